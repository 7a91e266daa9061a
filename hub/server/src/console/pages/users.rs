//! Users.

use axum::response::Response;
use maud::html;
use postern_model::Permission;
use secrecy::ExposeSecret;

use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{self, ago, copyable, empty, moment, prose, table, text};
use crate::services::users::{NewUser, RevokedUser, UserView};

const ROLES: [&str; 4] = ["viewer", "planner", "operator", "admin"];

pub async fn page(request: PageRequest) -> Result<Response> {
    let PageRequest {
        services, actor, ..
    } = &request;
    let users = services.users.list(actor).await?;
    let bindings = services.roles.list(actor).await?;
    let clusters = services.clusters.records(actor).await?;
    let is_admin = request.may(Permission::ManageUsers, None);
    let body = html! {
        @if is_admin {
            form.row method="post" action="/users/create" {
                (html::once())
                label { "Name" input name="name" required maxlength="48"; }
                label { "Role" select name="role" { @for role in ROLES { option { (role) } } } }
                label { "For" select name="cluster" {
                    option value="" { "all clusters" }
                    @for cluster in &clusters { option { (cluster.name) } }
                } }
                label { "Days" input type="number" name="days" value="90" min="1" required; }
                button.main { "Add a user" }
            }
        }
        p.quiet { "A viewer reads, and sees no secret. A planner also dry-runs and plans. An operator also decides on hosts and \
            cloud workers, allows a host for a day, and reads clusters. An admin does everything." }
        div #users data-live {
            (table(&users, ["Name", "Role", "Made by", "Last used", "Expires", ""], |UserView { record: user, roles }| [
                text(&user.name),
                text(roles),
                text(user.identity().map(|it| &*it.issuer).or(user.created_by.as_deref()).unwrap_or("–")),
                user.last_used_at.map_or(text("–"), ago),
                user.expires_at.map_or(text("–"), moment),
                html! { @if is_admin && user.name != actor.name() {
                    form method="post" action="/users/revoke" {
                        button.bad name="name" value=(user.name) data-confirm={ "End all access of " (user.name) "?" } { "Revoke" }
                    }
                } },
            ]))
        }
        h2 { "Roles by single sign-on and for CI" }
        div #roles data-live {
            @if bindings.is_empty() { (empty("There is none. `postern roles grant` gives a role to a group or a subject.")) } @else {
                (table(&bindings, ["Id", "Role", "Cluster", "To", "Issuer"], |binding| [
                    html! { code { (binding.id) } },
                    text(binding.role),
                    text(binding.cluster.as_deref().unwrap_or("all")),
                    text(&binding.holder),
                    text(&binding.issuer),
                ]))
            }
        }
    };
    html::page(&request, "Users", body)
}

pub async fn create(request: PageRequest) -> Result<Response> {
    let cluster = request.given("cluster");
    let seconds = request
        .number::<u64>("days")?
        .map(|days| days.saturating_mul(86_400));
    let new = request.services.users.create(
        &request.actor,
        request.field("name"),
        request.field("role"),
        cluster.as_deref(),
        seconds,
    );
    let NewUser {
        user,
        hubs,
        pin,
        token,
    } = new.await?;
    let config =
        serde_json::json!({"hub": hubs, "pin": pin.to_string(), "token": token.expose_secret()});
    let config = postern_talos::yaml::emit(&[config.into()]);
    let body = html! {
        div.card { p { (prose("This is shown once. It goes into their `~/.config/postern/config.yaml`.")) } (copyable(&config)) }
        p { a href="/users" { "← Users" } }
    };
    html::page(
        &request,
        &format!("The config of {}", user.record.name),
        body,
    )
}

pub async fn revoke(request: PageRequest) -> Result<Response> {
    let name = request.field("name");
    let RevokedUser { user, legacy } = request.services.users.revoke(&request.actor, name).await?;
    let can_return = user.record.identity().is_some() && !user.roles.is_empty();
    let lists = [
        ("These join tokens are revoked:", legacy.tokens),
        ("These temporary rules have ended:", legacy.rules),
        ("They made these users, who stay:", legacy.users),
    ];
    if !can_return && lists.iter().all(|(_, items)| items.is_empty()) {
        return html::go_to("/users");
    }
    let body = html! {
        @if can_return { p.warning { "Their groups still let them sign in again, as " (user.roles) ". Remove them at the provider too." } }
        @for (heading, items) in lists.iter().filter(|(_, items)| !items.is_empty()) {
            div.card { p { (heading) } ul { @for item in items { li { code { (item) } } } } }
        }
        p { a href="/users" { "← Users" } }
    };
    html::page(&request, &format!("{name} is revoked"), body)
}
