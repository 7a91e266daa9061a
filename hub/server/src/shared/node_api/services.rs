//! Reads what Talos says of a service.

use postern_model::Timestamp;
use postern_os::text::sanitize;
use postern_planner::ServiceTrouble;
use postern_talos_api::messages::{Service, ServiceEvent};

/// A service that has crashed twice in this many seconds is not healthy, whatever its last check said.
const CRASH_WINDOW: i64 = 60;
/// In each event of a crash.
const RESTARTS: &str = "going to restart";

pub fn trouble(id: &str, service: Option<&Service>, now: Timestamp) -> Option<ServiceTrouble> {
    let trouble = |state: &str, event: Option<&ServiceEvent>| {
        Some(ServiceTrouble {
            service: id.into(),
            state: sanitize(state).unwrap_or_default(),
            masked_event: None,
            event: event
                .and_then(|it| sanitize(&in_words(&it.message)))
                .unwrap_or_default(),
        })
    };
    let Some(service) = service else {
        return trouble(ServiceTrouble::NOT_STARTED, None);
    };
    // The two clocks may differ. That only hides crashes from this check, and no decision rests on it alone.
    let is_recent = |event: &&ServiceEvent| {
        event
            .at
            .is_some_and(|at| at.seconds.abs_diff(now.0) < CRASH_WINDOW.unsigned_abs())
    };
    let crashes = service.events().iter().filter(is_recent);
    let crashes: Vec<_> = crashes
        .filter(|event| event.message.contains(RESTARTS))
        .collect();
    match &crashes[..] {
        [_, .., last] if service.state != "Failed" => trouble(ServiceTrouble::CRASHING, Some(last)),
        _ if service.is_healthy() => None,
        _ => trouble(&service.state, service.events().last()),
    }
}

/// When the service's health last changed. It is the same in two answers only if the service was up in between.
pub fn last_change(service: &Service) -> String {
    let at = service
        .health
        .and_then(|health| health.last_change)
        .unwrap_or_default();
    format!("{}.{}", at.seconds, at.nanos)
}

/// The event of a service that has exited ends with the last 512 bytes of its log, in Go's quotes. The kubelet and
/// etcd log JSON, of which the message and the error are of use.
fn in_words(event: &str) -> String {
    let Some(log) = quoted_after(event, "(last log \"") else {
        return event.into();
    };
    let line = log.trim_end().lines().last().unwrap_or_default();
    let fields = ["msg", "err", "error"].map(|key| quoted_after(line, &format!("\"{key}\":\"")));
    match fields.into_iter().flatten().collect::<Vec<_>>()[..] {
        [] => format!("it exited: {line}"),
        ref fields => format!("it exited: {}", fields.join(": ")),
    }
}

/// The quoted text that follows `opening`, with its escapes undone.
fn quoted_after(text: &str, opening: &str) -> Option<String> {
    let quote = text.find(opening)? + opening.len() - 1;
    serde_json::Deserializer::from_str(&text[quote..])
        .into_iter()
        .next()?
        .ok()
}

#[cfg(test)]
mod tests {
    use postern_talos_api::messages::{Instant, ServiceHealth, ServiceHistory};

    use super::*;

    fn crash(log: &str) -> String {
        format!(
            "Error running Containerd(kubelet), going to restart forever: task \"kubelet\" failed: exit code 1 (last log {log:?})"
        )
    }

    #[test]
    fn a_crash_is_told_by_its_message_and_its_error_even_if_the_line_has_lost_its_start() {
        let line = r#"{"ts":1.7e12,"caller":"app/server.go:1","msg":"command failed","err":"no file \"/a\""}"#;
        for (log, expected) in [
            (
                format!("{{\"msg\":\"earlier\"}}\n{line}\n"),
                "it exited: command failed: no file \"/a\"",
            ),
            (line[50..].into(), "it exited: no file \"/a\""),
            ("plain words".into(), "it exited: plain words"),
        ] {
            assert_eq!(in_words(&crash(&log)), expected);
        }
    }

    #[test]
    fn a_check_that_passes_between_two_crashes_is_not_health() {
        let event = |seconds| ServiceEvent {
            message: crash("boom"),
            at: Some(Instant { seconds, nanos: 0 }),
        };
        let service = Service {
            id: "kubelet".into(),
            state: "Running".into(),
            history: Some(ServiceHistory {
                events: vec![event(100), event(110)],
            }),
            health: Some(ServiceHealth {
                healthy: true,
                ..Default::default()
            }),
        };
        let at = |now| trouble("kubelet", Some(&service), Timestamp(now)).map(|it| it.event);
        assert_eq!(at(115).as_deref(), Some("it exited: boom"));
        assert_eq!(at(165), None);
    }
}
