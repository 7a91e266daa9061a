//! Backups of each cluster and of the hub. It is not live, since a listing may cost a call to a bucket.

use axum::response::Response;
use futures_util::future::join_all;
use maud::html;
use postern_model::{ClusterName, Permission};
use postern_os::text::size;

use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{self, ago, empty, prose, table, text};

const SHOWN: usize = 10;

pub async fn page(request: PageRequest) -> Result<Response> {
    let clusters = request.services.clusters.records(&request.actor).await?;
    let with_etcd = clusters
        .iter()
        .filter(|cluster| cluster.spec.talos.is_some());
    let names: Vec<Option<&ClusterName>> = with_etcd
        .map(|cluster| Some(&cluster.name))
        .chain(request.may(Permission::Read, None).then_some(None))
        .collect();
    let lists = join_all(
        names
            .iter()
            .map(|name| request.services.backups.list(&request.actor, *name)),
    )
    .await;
    let body = html! {
        @for (name, list) in names.iter().zip(lists) {
            form.row method="post" action="/backups/create" {
                (html::once())
                h2 { @if let Some(name) = name { "etcd of " (name) } @else { "The hub" } }
                @if request.may(Permission::ManageBackups, *name) { button.last name="cluster" value=(name.map_or("", ClusterName::as_str)) { "Back up now" } }
            }
            @match list {
                Err(cause) => p.warning.bad.sentence { (cause.public_message()) },
                Ok(list) if list.is_empty() => (empty("There is none yet. They are taken on a schedule, and an admin can take one now.")),
                Ok(list) => (table(&list[..list.len().min(SHOWN)], ["Taken", "Size", "Where"], |backup| [
                    ago(backup.created_at),
                    html! { span.whole { (size(backup.bytes)) } },
                    text(&backup.location),
                ])),
            }
        }
        p.quiet { (prose("`postern backups list` has older ones, and `postern backups restore` goes back to one.")) }
    };
    html::page(&request, "Backups", body)
}

pub async fn create(request: PageRequest) -> Result<Response> {
    request
        .services
        .backups
        .create(&request.actor, request.given("cluster").map(Into::into))
        .await?;
    html::go_to("/backups")
}
