//! The frame of every page, and the parts that several share. Maud escapes markup, and `render` what would hide text.

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Redirect, Response};
use maud::{DOCTYPE, Markup, html};
use postern_model::{Actor, Permission, Timestamp};
use postern_os::clock::now;
use postern_os::random::new_id;
use postern_os::text::{age, printable, size, time};
use postern_proto::Flow;

use super::PageRequest;
use super::submissions::ONCE;
use crate::base::error::{Error, Result};

const SECTIONS: [(&str, &str); 8] = [
    ("/", "Overview"),
    ("/nodes", "Nodes"),
    ("/egress", "Egress"),
    ("/infra", "Infrastructure"),
    ("/tokens", "Tokens"),
    ("/backups", "Backups"),
    ("/users", "Users"),
    ("/audit", "Audit"),
];

/// The status of a page that asks before anything is done.
pub const QUESTION: StatusCode = StatusCode::ACCEPTED;

#[derive(Clone, Copy)]
pub enum Tone {
    Good,
    Waiting,
    Bad,
    Plain,
}

/// A page's parts with `data-live` and an id are kept current.
pub fn page(request: &PageRequest, title: &str, body: Markup) -> Result<Response> {
    Ok(render(frame(
        Some(&request.actor),
        request.path,
        title,
        body,
    )))
}

/// A page for someone who is not signed in.
pub fn stranger_page(title: &str, body: Markup) -> Response {
    render(frame(None, "", title, body))
}

pub fn render(markup: Markup) -> Response {
    Html(
        markup
            .into_string()
            .split('\n')
            .map(printable)
            .collect::<Vec<_>>()
            .join("\n"),
    )
    .into_response()
}

/// Asks before a form is carried out. The answer sends the same fields again, so it is about just these `items`.
pub fn ask(
    request: &PageRequest,
    question: &str,
    items: &[&str],
    answer: &str,
    back: &str,
) -> Result<Response> {
    let body = html! {
        form.card method="post" action=(request.path) {
            ul { @for item in items { li { code { (item) } } } }
            @for (name, value) in &request.fields { (hidden(name, value)) }
            div.row { button.bad name="confirmed" value="yes" { (answer) } a href=(back) { "No, go back" } }
        }
    };
    Ok((QUESTION, page(request, question, body)?).into_response())
}

pub fn hidden(name: &str, value: &str) -> Markup {
    html! { input type="hidden" name=(name) value=(value); }
}

/// Makes a form count once, however often it is sent. It differs each time, so it does not suit a live part.
pub fn once() -> Markup {
    hidden(ONCE, &new_id())
}

pub fn go_to(path: &str) -> Result<Response> {
    Ok(Redirect::to(path).into_response())
}

pub fn failure(actor: Option<&Actor>, error: Error) -> Response {
    let (status, title) = match error {
        Error::Invalid(_) | Error::InvalidFile(_) | Error::OverLimit(_) => {
            (StatusCode::BAD_REQUEST, "That was not done")
        }
        Error::Conflict(_) | Error::Unconfirmed(_) => (StatusCode::CONFLICT, "That was not done"),
        Error::NotFound(_) => (StatusCode::NOT_FOUND, "Not found"),
        Error::Unauthenticated(_) => (StatusCode::UNAUTHORIZED, "Not signed in"),
        Error::Denied(_) => (StatusCode::FORBIDDEN, "Not allowed"),
        Error::TryAgain(_) => (StatusCode::SERVICE_UNAVAILABLE, "Try again"),
        Error::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "The hub failed"),
    };
    let body = html! { p.card.sentence role="alert" { (prose(&error.public_message())) } };
    (status, render(frame(actor, "", title, body))).into_response()
}

fn frame(actor: Option<&Actor>, path: &str, title: &str, body: Markup) -> Markup {
    let section = SECTIONS
        .iter()
        .rev()
        .find(|(start, _)| path.starts_with(start));
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Postern" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/console.css";
                script src="/console.js" defer {}
            }
            body {
                a.skip href="#main" { "Skip to the page" }
                header {
                    a.brand href="/" { img src="/icon.svg" alt="" width="22" height="22"; "Postern" }
                    @if let Some(actor) = actor {
                        nav aria-label="Sections" {
                            @for it @ (href, name) in SECTIONS.iter().filter(|(href, _)| *href != "/users" || actor.may(Permission::Read)) {
                                a href=(href) aria-current=[(section == Some(it)).then_some("page")] { (name) }
                            }
                        }
                        form.user method="post" action="/sign-out" {
                            (actor.name())
                            @if let Actor::User(user) = actor { (badge(Tone::Plain, &user.roles.to_string())) }
                            button { "Sign out" }
                        }
                    }
                }
                main #main {
                    div.notices role="status" {
                        p.warning.bad #offline hidden { "The hub does not answer, so this page may be out of date." }
                        p.warning #paused hidden { "This page does not change while text is selected." }
                    }
                    h1 { (title) }
                    (body)
                }
            }
        }
    }
}

pub fn url(path: &str, fields: &[(&str, &str)]) -> String {
    let given = fields.iter().filter(|(_, value)| !value.is_empty());
    format!(
        "{path}?{}",
        form_urlencoded::Serializer::new(String::new())
            .extend_pairs(given)
            .finish()
    )
}

/// Text, with what is between backticks as code.
pub fn prose(text: &str) -> Markup {
    html! { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

/// Says what to do next.
pub fn empty(advice: &str) -> Markup {
    html! { p.empty { (prose(advice)) } }
}

pub fn badge(tone: Tone, text: &str) -> Markup {
    html! { span.badge.(["good", "waiting", "bad", "plain"][tone as usize]) { (text) } }
}

/// The state of a node, a token, a flow or a run, or the outcome in an audit record.
pub fn state(name: &str) -> Markup {
    let tone = match name {
        "configured" | "approved" | "valid" | "allowed" | "succeeded" => Tone::Good,
        "pending" | "leaving" | "running" | "planned" | "started" | "would deny" => Tone::Waiting,
        "rejected" | "revoked" | "denied" | "failed" | "refused" | "cancelled" | "interrupted" => {
            Tone::Bad
        }
        _ => Tone::Plain,
    };
    badge(tone, name)
}

/// How long ago, to the minute, so that a page does not change each second.
pub fn ago(Timestamp(at): Timestamp) -> Markup {
    html! { time title=(time(at)) { @if now() - at < 60 { "just now" } @else { (age(at)) " ago" } } }
}

pub fn moment(Timestamp(at): Timestamp) -> Markup {
    html! { time { (time(at).replace('T', " ").replace('Z', " UTC")) } }
}

pub fn copyable(text: &str) -> Markup {
    html! { div.copyable { pre { (text) } button type="button" data-copy=(text) { "Copy" } } }
}

/// A cell for each heading. On a phone a row becomes a list, with the headings as its labels.
pub fn table<T, const N: usize>(
    items: &[T],
    headings: [&str; N],
    cells: impl Fn(&T) -> [Markup; N],
) -> Markup {
    html! {
        table {
            thead { tr { @for heading in headings { th scope="col" { (heading) } } } }
            tbody {
                @for item in items {
                    tr { @for (heading, cell) in headings.iter().zip(cells(item)) { td data-label=(heading) { div { (cell) } } } }
                }
            }
        }
    }
}

pub fn text(value: impl ToString) -> Markup {
    html! { (value.to_string()) }
}

/// Facts with no value are left out.
pub fn facts<const N: usize>(facts: [(&str, Option<Markup>); N]) -> Markup {
    html! { dl { @for (name, value) in facts { @if let Some(value) = value { dt { (name) } dd { (value) } } } } }
}

/// Links to the same page for each of `clusters`, if there are several.
pub fn tabs(path: &str, clusters: &[&str], current: &str) -> Markup {
    html! {
        @if clusters.len() > 1 {
            nav.tabs aria-label="Clusters" {
                @for name in clusters {
                    a href=(url(path, &[("cluster", name)])) aria-current=[(*name == current).then_some("page")] { (name) }
                }
            }
        }
    }
}

/// Links to the pages before and after the one that starts at `skip`.
pub fn pager(
    path: &str,
    fields: &[(&str, &str)],
    skip: usize,
    size: usize,
    has_more: bool,
) -> Markup {
    let from = |skip: usize| url(path, &[fields, &[("skip", &skip.to_string())]].concat());
    html! {
        div.row.pages {
            @if skip > 0 { a href=(from(skip.saturating_sub(size))) { "← Previous" } }
            @if has_more { a.last href=(from(skip.saturating_add(size))) { "Next →" } }
        }
    }
}

pub fn node_link(id: &str, name: &str) -> Markup {
    html! { a href=(url("/nodes/show", &[("id", id)])) { (name) } }
}

pub fn explain_link(cluster: &str, destination: &str, label: Markup) -> Markup {
    html! { a href=(url("/egress", &[("cluster", cluster), ("explain", destination)])) title="Explain" { (label) } }
}

pub fn namespace_link(cluster: &str, namespace: &str, label: Markup) -> Markup {
    html! { a href=(url("/egress", &[("cluster", cluster), ("namespace", namespace)])) { (label) } }
}

/// A flow's node, and its pod if that is known.
pub fn sender(flow: &Flow) -> Markup {
    html! {
        (node_link(&flow.node_id, &flow.node))
        @if let Some((namespace, pod)) = flow.namespace.as_ref().zip(flow.pod.as_ref()) {
            br; (namespace_link(&flow.cluster, namespace, text(namespace))) span.quiet { "/" (text(pod)) }
        }
    }
}

/// The flow's destination, as `explain` takes it.
fn question_about(flow: &Flow) -> Option<String> {
    let port = flow.port.map(|port| format!(":{port}")).unwrap_or_default();
    let image = flow
        .image
        .as_ref()
        .map(|image| format!("{}{image}", postern_policy::IMAGE_SCHEME));
    image.or_else(|| {
        Some(format!(
            "{}{port}",
            flow.host.as_ref().or(flow.address.as_ref())?
        ))
    })
}

pub fn flows(flows: &[Flow]) -> Markup {
    table(
        flows,
        ["When", "From", "Verdict", "Destination", "Traffic", "Why"],
        |flow| {
            [
                ago(Timestamp(flow.last_at)),
                sender(flow),
                match question_about(flow).filter(|_| flow.verdict == "denied") {
                    Some(question) => {
                        let query = [
                            ("cluster", flow.cluster.as_str()),
                            ("explain", &question),
                            ("pool", flow.pool.as_deref().unwrap_or_default()),
                            ("namespace", flow.namespace.as_deref().unwrap_or_default()),
                        ];
                        html! { a href=(url("/egress", &query)) title="Explain" { (state(flow.outcome())) } }
                    }
                    None => state(flow.outcome()),
                },
                html! { (flow.destination()) " " span.quiet { (flow.protocol) } },
                html! { span.whole { (size(flow.bytes_sent.saturating_add(flow.bytes_received))) } },
                html! { span.quiet { (flow.why()) } },
            ]
        },
    )
}
