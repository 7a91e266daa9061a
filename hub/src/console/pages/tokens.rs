//! Join tokens.

use std::cmp::Reverse;

use axum::response::Response;
use maud::html;
use postern_proto::v1::CreateTokenRequest;

use crate::console::Visit;
use crate::console::html::{self, copyable, empty, moment, prose, state, table, text};
use crate::error::Result;

const SHOWN: usize = 200;

pub async fn page(visit: Visit) -> Result<Response> {
    let (mut tokens, clusters) = (visit.core.list_tokens().await?, visit.core.list_clusters().await?);
    tokens.sort_by_key(|token| (token.state != "valid", Reverse(token.expires_at)));
    let body = html! {
        @if visit.may("CreateToken") {
            form.row method="post" action="/tokens/create" {
                label { "For" select name="for" {
                    @for cluster in &clusters { @for pool in &cluster.pools { option { (cluster.name) "/" (pool.name) } } }
                    option value="gateway" { "a gateway" }
                } }
                label { "Uses" input type="number" name="uses" value="1" min="1" required; }
                label { "Hours" input type="number" name="hours" value="1" min="1" required; }
                button.main { "Make a token" }
            }
        }
        div #tokens data-live {
            @if tokens.is_empty() { (empty("There is none. A machine off AWS needs one to join, and so does a gateway; an admin makes them here.")) } @else {
                (table(&tokens[..tokens.len().min(SHOWN)], ["Id", "For", "State", "Used", "Expires", ""], |token| [
                    html! { code { (token.id) } },
                    text([&token.cluster, &token.pool, &token.node].into_iter().flatten().cloned().reduce(|all, part| format!("{all}/{part}")).unwrap_or("a gateway".into())),
                    state(&token.state),
                    html! { (token.used) " of " (token.uses) },
                    moment(token.expires_at),
                    html! { @if token.state == "valid" && visit.may("RevokeToken") {
                        form method="post" action="/tokens/revoke" { button.bad name="id" value=(token.id) { "Revoke" } }
                    } },
                ]))
            }
            @if tokens.len() > SHOWN { p.quiet { (prose("`postern tokens list` has the rest.")) } }
        }
    };
    html::page(&visit, "Tokens", body)
}

pub async fn create(visit: Visit) -> Result<Response> {
    let (cluster, pool) = visit.field("for").split_once('/').unwrap_or_default();
    let request = CreateTokenRequest {
        cluster: cluster.into(),
        pool: pool.into(),
        gateway: visit.field("for") == "gateway",
        uses: visit.number("uses")?.unwrap_or(1),
        ttl_seconds: visit.number::<u64>("hours")?.unwrap_or(1).saturating_mul(3600),
        node: None,
    };
    let made = visit.core.create_token(&visit.actor, request).await?;
    let command = match pool {
        "" => format!(
            "postern gateway --data-dir /var/lib/postern --advertise ADDRESS --hub {} --hub-pin {}",
            made.hub, made.hub_pin
        ),
        _ => format!("postern user-data --cluster {cluster} --pool {pool}"),
    };
    let body = html! {
        div.card { p { "This is shown once. Use it so:" } (copyable(&format!("{command} --token {}", made.token))) }
        p { a href="/tokens" { "← Tokens" } }
    };
    html::page(&visit, "A new token", body)
}

pub async fn revoke(visit: Visit) -> Result<Response> {
    visit.core.revoke_token(&visit.actor, visit.field("id")).await?;
    html::go_to("/tokens")
}
