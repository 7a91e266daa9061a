//! Reads the PKCS #7 SignedData around an attested document. It checks nothing.

use x509_parser::asn1_rs::{Any, Class, FromDer, Tag};

const MOST_CERTIFICATES: usize = 4;

pub struct Envelope<'a> {
    pub content: &'a [u8],
    /// Whoever sent the envelope chose these. Each is in DER.
    pub certificates: Vec<&'a [u8]>,
    pub signature: &'a [u8],
}

/// An element of DER.
#[derive(Clone, Copy)]
struct Element<'a> {
    class: Class,
    tag: Tag,
    whole: &'a [u8],
    inside: &'a [u8],
}

impl<'a> Envelope<'a> {
    /// `None` unless there is one signer, with no signed attributes, so that the signature is over the content itself.
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let [outer] = elements(der)?[..] else {
            return None;
        };
        let [_type, wrapped] = elements(outer.inside)?[..] else {
            return None;
        };
        let [signed_data] = elements(wrapped.inside)?[..] else {
            return None;
        };
        let [_version, _digests, content_info, bag, signers] = elements(signed_data.inside)?[..]
        else {
            return None;
        };
        let [_type, wrapped] = elements(content_info.inside)?[..] else {
            return None;
        };
        let [content] = elements(wrapped.inside)?[..] else {
            return None;
        };
        let [signer] = elements(signers.inside)?[..] else {
            return None;
        };
        let [_version, _id, _digest, _algorithm, signature] = elements(signer.inside)?[..] else {
            return None;
        };
        let certificates: Vec<&[u8]> = elements(bag.inside)?.iter().map(|it| it.whole).collect();
        let is_sound =
            content.is_bytes() && signature.is_bytes() && certificates.len() <= MOST_CERTIFICATES;
        is_sound.then_some(Self {
            content: content.inside,
            certificates,
            signature: signature.inside,
        })
    }
}

impl Element<'_> {
    fn is_bytes(&self) -> bool {
        self.class == Class::Universal && self.tag == Tag::OctetString
    }
}

fn elements(mut bytes: &[u8]) -> Option<Vec<Element<'_>>> {
    let mut found = Vec::new();
    while !bytes.is_empty() {
        let (rest, any) = Any::from_der(bytes).ok()?;
        found.push(Element {
            class: any.class(),
            tag: any.tag(),
            whole: &bytes[..bytes.len() - rest.len()],
            inside: any.data,
        });
        bytes = rest;
    }
    Some(found)
}
