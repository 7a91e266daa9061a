//! The audit trail.

use axum::response::Response;
use maud::html;
use postern_model::{AuditFilter, Timestamp};

use crate::base::error::Result;
use crate::console::PageRequest;
use crate::console::html::{self, empty, moment, prose, table, url};

const PAGE: u32 = 100;
const FILTERS: [(&str, &str); 3] = [
    ("actor", "Who"),
    ("action", "Action"),
    ("subject", "Subject"),
];

pub async fn page(request: PageRequest) -> Result<Response> {
    let [actor, action, subject] = FILTERS.map(|(name, _)| request.given(name));
    let filter = AuditFilter {
        clusters: None,
        after: None,
        actor,
        action,
        subject,
        since: Timestamp(0),
        before: request.number("before")?,
        limit: PAGE,
    };
    let records = request
        .services
        .audit
        .records(&request.actor, filter)
        .await?;
    let older = records.get(PAGE as usize - 1).map(|oldest| {
        let before = oldest.number.to_string();
        let filters = FILTERS.map(|(name, _)| (name, request.field(name)));
        url("/audit", &[&filters[..], &[("before", &before)]].concat())
    });
    let body = html! {
        form.row role="search" {
            @for (name, label) in FILTERS { input.wide name=(name) value=(request.field(name)) aria-label=(label) placeholder=(label); }
            button { "Filter" }
        }
        div #records data-live {
            @if records.is_empty() { (empty("No record matches. Who and Subject take a whole name, and Action a part.")) } @else {
                (table(&records, ["When", "Who", "Action", "Outcome", "Subject", "Detail"], |record| [
                    moment(record.at),
                    html! { span.whole { (record.actor) " " span.quiet { (record.address.as_deref().unwrap_or_default()) } } },
                    html! { span.whole { (record.action) } },
                    record.outcome.as_deref().map(html::state).unwrap_or_default(),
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
    html::page(&request, "Audit", body)
}
