//! Users.

use axum::response::Response;
use maud::html;
use postern_proto::v1::{NewUser, User};

use crate::console::Visit;
use crate::console::html::{self, Tone, badge, copyable, prose, table, text};
use crate::error::Result;

const ROLES: [(&str, &str); 3] = [
    ("viewer", "Read, and see no secret"),
    ("operator", "Also approve hosts and AWS workers, allow a host for a while, and read clusters"),
    ("admin", "Everything"),
];

pub async fn page(visit: Visit) -> Result<Response> {
    let users = visit.core.list_users().await?;
    let body = html! {
        @if visit.may("CreateUser") {
            form.row method="post" action="/users/create" {
                label { "Name" input name="name" required maxlength="48"; }
                label { "Role" select name="role" { @for (role, _) in ROLES { option { (role) } } } }
                button.main { "Add a user" }
            }
        }
        div #users data-live {
            (table(&users, ["Name", "Role", "May", ""], |user| [
                text(&user.name),
                badge(Tone::Plain, &user.role),
                html! { span.quiet { (ROLES.iter().find(|(role, _)| *role == user.role).map_or("", |(_, may)| may)) } },
                html! { @if visit.may("RevokeUser") && user.name != visit.actor.name {
                    form method="post" action="/users/revoke" {
                        button.bad name="name" value=(user.name) data-confirm={ "End all access of " (user.name) "?" } { "Revoke" }
                    }
                } },
            ]))
        }
    };
    html::page(&visit, "Users", body)
}

pub async fn create(visit: Visit) -> Result<Response> {
    let user = User { name: visit.field("name").into(), role: visit.field("role").into() };
    let NewUser { name, hub, pin, token, .. } = visit.core.create_user(&visit.actor, user).await?;
    let config = postern_talos::yaml::emit(&[serde_json::json!({"hub": hub, "pin": pin, "token": token}).into()]);
    let body = html! {
        div.card { p { (prose("This is shown once. It goes into their `~/.config/postern/config.yaml`.")) } (copyable(&config)) }
        p { a href="/users" { "← Users" } }
    };
    html::page(&visit, &format!("The config of {name}"), body)
}

pub async fn revoke(visit: Visit) -> Result<Response> {
    visit.core.revoke_user(&visit.actor, visit.field("name")).await?;
    html::go_to("/users")
}
