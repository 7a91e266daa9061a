//! Join tokens.

use std::cmp::Reverse;

use axum::response::Response;
use maud::html;
use postern_model::{Permission, TokenPurpose, TokenState};
use secrecy::ExposeSecret;

use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{self, copyable, empty, moment, prose, state, table, text};
use crate::services::tokens::{NewToken, TokenView};

const SHOWN: usize = 200;

pub async fn page(request: PageRequest) -> Result<Response> {
    let clusters = request.services.clusters.records(&request.actor).await?;
    let mut tokens = request.services.tokens.list(&request.actor).await?;
    tokens.sort_by_key(|token| {
        (
            token.state != TokenState::Valid,
            Reverse(token.record.expires_at),
        )
    });
    let body = html! {
        @if request.actor.may_somewhere(Permission::ManageTokens) {
            form.row method="post" action="/tokens/create" {
                (html::once())
                label { "For" select name="for" {
                    @for cluster in clusters.iter().filter(|it| request.may(Permission::ManageTokens, &it.name)) {
                        @for pool in &cluster.spec.pools { option { (cluster.name) "/" (pool.name) } }
                    }
                    @if request.may(Permission::ManageTokens, None) { option value="gateway" { "a gateway" } }
                } }
                label { "Uses" input type="number" name="uses" value="1" min="1" required; }
                label { "Hours" input type="number" name="hours" value="1" min="1" required; }
                button.main { "Make a token" }
            }
        }
        div #tokens data-live {
            @if tokens.is_empty() { (empty("There is none. A machine in no scaling group needs one to join, and so does a gateway; an admin makes them here.")) } @else {
                (table(&tokens[..tokens.len().min(SHOWN)], ["Id", "For", "State", "Used", "Expires", ""], |TokenView { record: token, state: standing }| [
                    html! { code { (token.id) } },
                    text(&token.purpose),
                    state(&standing.to_string()),
                    html! { (token.used) " of " (token.uses) },
                    moment(token.expires_at),
                    html! { @if *standing == TokenState::Valid && request.may(Permission::ManageTokens, token.purpose.cluster()) {
                        form method="post" action="/tokens/revoke" { button.bad name="id" value=(token.id) { "Revoke" } }
                    } },
                ]))
            }
            @if tokens.len() > SHOWN { p.quiet { (prose("`postern tokens list` has the rest.")) } }
        }
    };
    html::page(&request, "Tokens", body)
}

pub async fn create(request: PageRequest) -> Result<Response> {
    let (cluster, pool) = request.field("for").split_once('/').unwrap_or_default();
    let purpose = match request.field("for") {
        "gateway" => TokenPurpose::Gateway,
        _ => TokenPurpose::Node {
            cluster: cluster.into(),
            pool: pool.into(),
            name: None,
        },
    };
    let uses = request.number("uses")?.unwrap_or(1);
    let seconds = request
        .number::<u64>("hours")?
        .unwrap_or(1)
        .saturating_mul(3600);
    let NewToken { secret, hub, .. } = request
        .services
        .tokens
        .create(&request.actor, purpose, uses, seconds)
        .await?;
    let command = match pool {
        "" => format!(
            "postern gateway --data-dir /var/lib/postern --advertise ADDRESS --hub {} --hub-pin {}",
            hub.addresses, hub.pin
        ),
        _ => format!("postern user-data --cluster {cluster} --pool {pool}"),
    };
    let body = html! {
        div.card { p { "This is shown once. Use it so:" } (copyable(&format!("{command} --token {}", secret.expose_secret()))) }
        p { a href="/tokens" { "← Tokens" } }
    };
    html::page(&request, "A new token", body)
}

pub async fn revoke(request: PageRequest) -> Result<Response> {
    request
        .services
        .tokens
        .revoke(&request.actor, request.field("id"))
        .await?;
    html::go_to("/tokens")
}
