//! Asserts that a request is denied, and for the expected reason.
//!
//! A dead tunnel or a stopped server also makes curl fail. So each assertion checks how curl failed, and also checks
//! evidence that does not come from curl.

use serde_json::Value;

use crate::{Host, Lab, Output, Process, eventually, wait_until};

/// How a denied request fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Denial {
    /// The gateway's resolver answers that the name does not exist.
    Lookup,
    /// The gateway answers the SYN with a reset.
    Connect,
    /// The gateway resets the connection once it has read the ClientHello.
    Hello,
    /// The gateway resets a connection that sends something other than TLS.
    Plaintext,
    /// A route or a firewall rule rejects the packet before it reaches any gateway.
    Unreachable,
    /// Nothing answers the SYN. The request must give an IP address, so that it cannot fail at the lookup instead.
    Dropped,
    /// One of several denials, where the test cannot control which of them comes first.
    OneOf(&'static [Denial]),
}

/// What shows that a request failed because it was denied.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    /// The gateway logs a new denial of the request's destination, with this code.
    FlowRecord(&'a Lab, &'a str),
    /// A control request from this host, with these arguments for curl, succeeds right afterwards.
    Control(&'a Host, &'a str),
    /// This process logs this text. It is for a gateway that passes nothing, where no control request can succeed.
    Log(&'a Process, &'a str),
}

/// Asserts that curl with the arguments `request` is denied on `host`. Returns curl's error message.
#[track_caller]
pub fn assert_denied(host: &Host, request: &str, denial: Denial, evidence: Evidence<'_>) -> String {
    let output = check(request, denial, evidence, || denial.send(host, request));
    output
        .stderr
        .lines()
        .rfind(|line| line.starts_with("curl: "))
        .unwrap_or_default()
        .into()
}

/// Like [`assert_denied`], but repeats the request until a change that is on its way has taken effect.
#[track_caller]
pub fn wait_until_denied(host: &Host, request: &str, denial: Denial, evidence: Evidence<'_>) {
    let what = format!("`curl {request}` is denied as {denial:?}");
    let attempt = || Some(denial.send(host, request)).filter(|output| denial.matches(output));
    check(request, denial, evidence, || eventually(&what, attempt));
}

/// curl's arguments for an HTTPS request to `name` at `address`, without a lookup.
pub fn with_name_at(name: &str, address: impl std::fmt::Display) -> String {
    format!("--resolve {name}:443:{address} https://{name}/")
}

#[track_caller]
fn check(
    request: &str,
    denial: Denial,
    evidence: Evidence<'_>,
    send: impl FnOnce() -> Output,
) -> Output {
    let logged_before = match evidence {
        Evidence::FlowRecord(lab, code) => logged_denials(lab, request, denial, code),
        Evidence::Control(..) | Evidence::Log(..) => 0,
    };
    let output = send();
    assert!(
        denial.matches(&output),
        "`curl {request}` was not denied as {denial:?}: {output:#?}"
    );
    match evidence {
        Evidence::FlowRecord(lab, code) => {
            wait_until(&format!("`curl {request}` is logged as {code}"), || {
                logged_denials(lab, request, denial, code) > logged_before
            })
        }
        Evidence::Control(host, control) => {
            let output = host.curl(control);
            assert!(
                output.succeeded(),
                "the control request `curl {control}` failed too: {output:#?}"
            );
        }
        Evidence::Log(process, text) => process.wait_for_log(text),
    }
    output
}

/// How many denials with `code` the flow log has for the host name or the address in `request`.
fn logged_denials(lab: &Lab, request: &str, denial: Denial, code: &str) -> u64 {
    let words: Vec<&str> = request.split([' ', '/', ':']).collect();
    let is_in_request = |field: &Value| field.as_str().is_some_and(|text| words.contains(&text));
    let is_match = |flow: &&Value| {
        flow["code"] == code
            && flow["observed"] != true
            && (flow["protocol"] == "dns") == (denial == Denial::Lookup)
            && (is_in_request(&flow["host"]) || is_in_request(&flow["address"]))
    };
    lab.list("flows --denied")
        .iter()
        .filter(is_match)
        .map(|flow| flow["count"].as_u64().unwrap())
        .sum()
}

impl Denial {
    fn send(self, host: &Host, request: &str) -> Output {
        // A dropped request always lasts for the whole timeout. For the others the timeout is only a deadline.
        let seconds = if self == Self::Dropped { 3 } else { 30 };
        // Only the verbose output tells a reset from a missing route.
        host.curl(&format!("--verbose --connect-timeout {seconds} {request}"))
    }

    fn matches(self, output: &Output) -> bool {
        let (code, messages): (i32, &[&str]) = match self {
            Self::Lookup => (6, &["Could not resolve host"]),
            Self::Connect => (7, &["Connection refused"]),
            Self::Hello => (35, &["Connection reset by peer"]),
            Self::Plaintext => (56, &["Connection reset by peer"]),
            // The last is how Linux reports an IPv6 packet that a firewall rejects.
            Self::Unreachable => (
                7,
                &[
                    "Network is unreachable",
                    "No route to host",
                    "Permission denied",
                ],
            ),
            // The wording depends on curl's version.
            Self::Dropped => (
                28,
                &[
                    "Timeout was reached",
                    "Connection timed out",
                    "Connection timeout",
                ],
            ),
            Self::OneOf(denials) => return denials.iter().any(|denial| denial.matches(output)),
        };
        // A timeout after the connection has opened is not a dropped SYN.
        let connected_unexpectedly = self == Self::Dropped
            && ["Connected to", "Established connection to"]
                .iter()
                .any(|it| output.stderr.contains(it));
        output.code == Some(code)
            && messages
                .iter()
                .any(|message| output.stderr.contains(message))
            && !connected_unexpectedly
    }
}
