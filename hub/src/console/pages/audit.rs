//! The audit trail.

use axum::response::Response;
use maud::html;
use postern_proto::v1::ListAuditRequest;

use crate::console::Visit;
use crate::console::html::{self, empty, moment, prose, table, url};
use crate::error::Result;

const PAGE: u32 = 100;
const FILTERS: [(&str, &str); 3] = [("actor", "Who"), ("action", "Action"), ("subject", "Subject")];

pub async fn page(visit: Visit) -> Result<Response> {
    let [actor, action, subject] = FILTERS.map(|(name, _)| visit.given(name));
    let filter = ListAuditRequest { actor, action, subject, since: 0, before: visit.number("before")?, limit: PAGE };
    let records = visit.core.list_audit(&visit.actor, filter).await?;
    let older = records.get(PAGE as usize - 1).map(|oldest| {
        let (before, filters) = (oldest.number.to_string(), FILTERS.map(|(name, _)| (name, visit.field(name))));
        url("/audit", &[&filters[..], &[("before", &before)]].concat())
    });
    let body = html! {
        form.row role="search" {
            @for (name, label) in FILTERS { input.wide name=(name) value=(visit.field(name)) aria-label=(label) placeholder=(label); }
            button { "Filter" }
        }
        div #records data-live {
            @if records.is_empty() { (empty("No record matches. Who and Subject take a whole name, and Action a part.")) } @else {
                (table(&records, ["When", "Who", "Action", "Subject", "Detail"], |record| [
                    moment(record.at),
                    html! { span.whole { (record.actor) " " span.quiet { (record.address.as_deref().unwrap_or_default()) } } },
                    html! { span.whole { (record.action) } },
                    html! { a href=(url("/audit", &[("subject", &record.subject)])) { (record.subject) } },
                    html! { @if !record.detail.is_empty() { span.quiet { (prose(&record.detail)) } } },
                ]))
            }
            div.row.pages {
                span.quiet { (prose("`postern audit --limit 0 -o json` exports it all.")) }
                @if let Some(older) = older { a.last href=(older) { "Older →" } }
            }
        }
    };
    html::page(&visit, "Audit", body)
}
