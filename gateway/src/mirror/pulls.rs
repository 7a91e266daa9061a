//! One node's pulls in the flow log. The many requests for an image's manifests and layers make one record.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use postern_mirror::{BadRequest, Digest, Error, Object, Pull};
use postern_os::clock::now;
use postern_policy::{ImageRule, Reason, Repository, Rule};
use postern_proto::v1::Flow;

use crate::lock;
use crate::log::{self, FlowLog, Outcome, Tallies};
use crate::roster::Member;

/// A pull is over once its repository has been quiet this long.
const IDLE: Duration = Duration::from_secs(10);
/// A redirect costs a node nothing, so there is a limit on its open records. Past it, one is closed early.
const OPEN_RECORDS: usize = 256;

pub struct Pulls {
    pub member: Arc<Member>,
    log: FlowLog,
    open: Mutex<AHashMap<Repository, Open>>,
    /// The denials and failures, by image and by the code of the reason.
    tallies: Mutex<Tallies<(String, &'static str)>>,
}

struct Open {
    record: Flow,
    /// The tag that began the pull, and the manifests that belong to it.
    parts: Vec<Object>,
    last_at: Instant,
    is_written: bool,
}

impl Pulls {
    pub fn new(member: Arc<Member>, log: FlowLog) -> Self {
        Self {
            member,
            log,
            open: Mutex::default(),
            tallies: Mutex::default(),
        }
    }

    pub fn note_manifest(&self, pull: &Pull, rule: &ImageRule, digests: Vec<Digest>) {
        self.with_record(
            pull,
            Some(rule),
            |open| !open.parts.contains(&pull.object),
            |open| {
                let new: Vec<_> = digests
                    .into_iter()
                    .map(Object::Manifest)
                    .filter(|it| !open.parts.contains(it))
                    .collect();
                open.parts.extend(new);
            },
        );
    }

    pub fn note_sent(&self, pull: &Pull, rule: &ImageRule, bytes: u64) {
        self.with_record(
            pull,
            Some(rule),
            |_| false,
            |open| open.record.bytes_received += bytes,
        );
    }

    /// The mirror sees no manifest of such a pull, so only another tag begins another record.
    pub fn note_redirect(&self, pull: &Pull, rule: Option<&Rule>) {
        let is_another = |open: &Open| {
            matches!(pull.object, Object::Tag(_)) && !open.parts.contains(&pull.object)
        };
        self.with_record(pull, rule, is_another, |open| {
            open.record.reason = "the node may reach the registry itself".into()
        });
    }

    pub fn note_denial(&self, pull: &Pull, is_observed: bool) {
        let outcome = if is_observed {
            Outcome::Observed
        } else {
            Outcome::Denied
        };
        self.tally(
            outcome,
            Some(pull),
            Reason::NoRule.code(),
            "no rule of `egress.images` covers it",
        );
    }

    pub fn note_failure(&self, pull: &Pull, error: &Error) {
        let outcome = if matches!(error, Error::Forbidden(..)) {
            Outcome::Denied
        } else {
            Outcome::Failed
        };
        self.tally(outcome, Some(pull), error.code(), error);
    }

    pub fn note_bad_request(&self, why: &BadRequest) {
        self.tally(Outcome::Denied, None, why.code(), why);
    }

    /// Writes what is new, and returns whether anything is left to write later.
    pub fn flush(&self) -> bool {
        let mut open = lock(&self.open);
        open.retain(|_, pull| {
            pull.record.open = pull.last_at.elapsed() < IDLE;
            if !std::mem::replace(&mut pull.is_written, true) || !pull.record.open {
                self.log.write(&self.member, &pull.record);
            }
            pull.record.open
        });
        let mut tallies = lock(&self.tallies);
        tallies.flush(&self.member, Instant::now(), &self.log);
        !open.is_empty() || !tallies.is_empty()
    }

    /// Changes the record that `pull` belongs to. That is the open one of its repository, unless `is_another`.
    fn with_record(
        &self,
        pull: &Pull,
        rule: Option<&impl Display>,
        is_another: impl FnOnce(&Open) -> bool,
        change: impl FnOnce(&mut Open),
    ) {
        let mut all = lock(&self.open);
        let is_new = all.get(&pull.repository).is_none_or(is_another);
        if is_new {
            let to_close = all
                .keys()
                .find(|other| **other == pull.repository || all.len() >= OPEN_RECORDS)
                .cloned();
            for earlier in to_close
                .iter()
                .chain([&pull.repository])
                .filter_map(|it| all.remove(it))
            {
                self.log.write(
                    &self.member,
                    &Flow {
                        open: false,
                        ..earlier.record
                    },
                );
            }
        }
        let open = all.entry(pull.repository.clone()).or_insert_with(|| {
            let mut record = log::record(self.log.new_id(), &self.member);
            describe(Some(pull), &mut record);
            record.verdict = "allowed".into();
            record.reason = "a rule allows it".into();
            record.rule =
                rule.map(|rule| rule.to_string().chars().take(log::LONGEST_RULE).collect());
            Open {
                record,
                parts: vec![pull.object.clone()],
                last_at: Instant::now(),
                is_written: false,
            }
        });
        change(open);
        (open.last_at, open.record.last_at, open.is_written) = (Instant::now(), now(), false);
    }

    fn tally(
        &self,
        outcome: Outcome,
        pull: Option<&Pull>,
        code: &'static str,
        reason: impl Display,
    ) {
        // Under `observe` a pull goes on to its digests, which would each be a kind of their own.
        let name = pull.map(|it| {
            if outcome == Outcome::Observed {
                it.repository.to_string()
            } else {
                it.to_string()
            }
        });
        lock(&self.tallies).count(
            (outcome, (name.unwrap_or_default(), code)),
            &self.member,
            Instant::now(),
            &self.log,
            |record| {
                describe(pull, record);
                record.code = Some(code.into());
                record.reason = reason.to_string().chars().take(log::LONGEST_RULE).collect();
            },
        );
    }
}

fn describe(pull: Option<&Pull>, record: &mut Flow) {
    record.protocol = "image".into();
    record.image = pull.map(Pull::to_string);
    record.host = pull.map(|pull| pull.repository.registry.to_string());
}
