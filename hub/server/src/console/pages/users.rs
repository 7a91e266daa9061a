//! Users.

use axum::response::Response;
use maud::html;
use postern_model::Permission;
use secrecy::ExposeSecret;

use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{self, Tone, badge, copyable, prose, table, text};
use crate::services::users::NewUser;

const ROLES: [(&str, &str); 3] = [
    ("viewer", "Read, and see no secret"),
    (
        "operator",
        "Also approve and cut off hosts and AWS workers, allow a host for a while, and read clusters",
    ),
    ("admin", "Everything"),
];

pub async fn page(request: PageRequest) -> Result<Response> {
    let users = request.services.users.list(&request.actor).await?;
    let body = html! {
        @if request.may(Permission::ManageUsers) {
            form.row method="post" action="/users/create" {
                (html::once())
                label { "Name" input name="name" required maxlength="48"; }
                label { "Role" select name="role" { @for (role, _) in ROLES { option { (role) } } } }
                button.main { "Add a user" }
            }
        }
        div #users data-live {
            (table(&users, ["Name", "Role", "May", ""], |user| [
                text(&user.name),
                badge(Tone::Plain, &user.role.to_string()),
                html! { span.quiet { (ROLES.iter().find(|(role, _)| *role == user.role.to_string()).map_or("", |(_, may)| may)) } },
                html! { @if request.may(Permission::ManageUsers) && user.name != request.actor.name() {
                    form method="post" action="/users/revoke" {
                        button.bad name="name" value=(user.name) data-confirm={ "End all access of " (user.name) "?" } { "Revoke" }
                    }
                } },
            ]))
        }
    };
    html::page(&request, "Users", body)
}

pub async fn create(request: PageRequest) -> Result<Response> {
    let new =
        request
            .services
            .users
            .create(&request.actor, request.field("name"), request.field("role"));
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
    html::page(&request, &format!("The config of {}", user.name), body)
}

pub async fn revoke(request: PageRequest) -> Result<Response> {
    request
        .services
        .users
        .revoke(&request.actor, request.field("name"))
        .await?;
    html::go_to("/users")
}
