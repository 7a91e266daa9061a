//! Reads the replies of the Query protocol.

use std::str::FromStr;

use roxmltree::{Document, Node};

/// An element. A path names its descendants, like `placement/availabilityZone`.
#[derive(Clone, Copy)]
pub struct Xml<'a>(Node<'a, 'a>);

impl<'a> Xml<'a> {
    /// EC2 puts a result straight into the response, and the other services into an element of its own.
    pub fn reply_to(action: &str, document: &'a Document<'a>) -> Option<Self> {
        let response = Self(document.root_element());
        let is_the_reply = response
            .0
            .has_tag_name(format!("{action}Response").as_str());
        is_the_reply.then(|| {
            response
                .find(&format!("{action}Result"))
                .unwrap_or(response)
        })
    }

    pub fn find(self, path: &str) -> Option<Self> {
        let child =
            |node: Node<'a, 'a>, name: &str| node.children().find(|child| child.has_tag_name(name));
        path.split('/').try_fold(self.0, child).map(Self)
    }

    /// `None` for an element that is missing or empty.
    pub fn text(self, path: &str) -> Option<&'a str> {
        self.find(path)?.0.text()
    }

    pub fn own_text(self) -> Option<&'a str> {
        self.0.text()
    }

    pub fn parse<T: FromStr>(self, path: &str) -> Option<T> {
        self.text(path)?.parse().ok()
    }

    /// The items of a list.
    pub fn items(self, path: &str) -> impl Iterator<Item = Self> + use<'a> {
        self.find(path)
            .into_iter()
            .flat_map(|list| list.0.children())
            .filter(Node::is_element)
            .map(Self)
    }
}
