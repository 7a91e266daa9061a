//! Backups of each cluster and of the hub. It is not live, since a listing may cost a call to S3.

use axum::response::Response;
use futures_util::future::join_all;
use maud::html;
use postern_os::text::size;

use crate::console::Visit;
use crate::console::html::{self, ago, empty, prose, table, text};
use crate::error::Result;

const SHOWN: usize = 10;

pub async fn page(visit: Visit) -> Result<Response> {
    let clusters = visit.core.store.read().await?.clusters().await?;
    let with_etcd = clusters.iter().filter(|cluster| cluster.spec.talos.is_some());
    let names: Vec<&str> = with_etcd.map(|cluster| cluster.spec.name.as_str()).chain([""]).collect();
    let lists = join_all(names.iter().map(|name| visit.core.list_backups(name))).await;
    let body = html! {
        @for (name, list) in names.iter().zip(lists) {
            form.row method="post" action="/backups/create" {
                h2 { @if name.is_empty() { "The hub" } @else { "etcd of " (name) } }
                @if visit.may("CreateBackup") { button.last name="cluster" value=(name) { "Back up now" } }
            }
            @match list {
                Err(cause) => p.warning.bad.sentence { (tonic::Status::from(cause).message()) },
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
    html::page(&visit, "Backups", body)
}

pub async fn create(visit: Visit) -> Result<Response> {
    // It goes on if the browser leaves.
    let backup = tokio::spawn(async move { visit.core.create_backup(&visit.actor, visit.field("cluster")).await });
    backup.await.map_err(anyhow::Error::from)??;
    html::go_to("/backups")
}
