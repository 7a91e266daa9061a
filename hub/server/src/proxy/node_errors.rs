//! Finds the failures in Talos's answer to a call for several nodes. That answer's status is OK even if all failed.

use prost::Message;

/// A flag for compression, and the message's length.
const GRPC_PREFIX: usize = 5;
/// An answer to a call that changes something is far shorter.
const LONGEST_ANSWER: usize = 1 << 20;

/// The start of an answer's body.
#[derive(Default)]
pub struct NodeErrors(Vec<u8>);

/// What the answers of all of Talos's unary methods have in common.
#[derive(Message)]
struct Answer {
    #[prost(message, repeated, tag = "1")]
    parts: Vec<Part>,
}

#[derive(Message)]
struct Part {
    #[prost(message, optional, tag = "1")]
    source: Option<Source>,
}

#[derive(Message)]
struct Source {
    #[prost(string, tag = "1")]
    node: String,
    #[prost(string, tag = "2")]
    error: String,
}

impl NodeErrors {
    pub fn read(&mut self, data: &[u8]) {
        self.0
            .extend(data.iter().take(LONGEST_ANSWER - self.0.len()));
    }

    pub fn failed_nodes(&self) -> Vec<String> {
        let answer =
            Answer::decode(self.0.get(GRPC_PREFIX..).unwrap_or_default()).unwrap_or_default();
        let sources = answer.parts.into_iter().filter_map(|part| part.source);
        sources
            .filter(|source| !source.error.is_empty())
            .map(|source| source.node)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_has_failed_if_its_part_holds_an_error() {
        let body = b"\0\0\0\0\x12\x0a\x05\x0a\x03\x0a\x01a\x0a\x09\x0a\x07\x0a\x01b\x12\x02no";
        let mut errors = NodeErrors::default();
        assert!(errors.failed_nodes().is_empty());
        body.chunks(3).for_each(|data| errors.read(data));
        assert_eq!(errors.failed_nodes(), ["b"]);
    }
}
