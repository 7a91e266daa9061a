//! Reads the server name from a TLS ClientHello, however it is cut into records and segments.

use crate::HostName;

const LIMIT: usize = 16 << 10;
const HANDSHAKE_RECORD: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hello {
    /// The server name. With Encrypted ClientHello this is the outer name.
    Name(HostName),
    NoName,
    /// The stream is not TLS. This also covers a hello that is malformed, or that a server might read in another way
    /// than we do.
    NotTls,
    TooLong,
}

#[derive(Debug, Default)]
pub struct HelloReader {
    record_header: Vec<u8>,
    left_in_record: usize,
    message: Vec<u8>,
}

impl HelloReader {
    /// Takes the next bytes of the stream. `None` means that the reader needs more.
    pub fn read(&mut self, mut bytes: &[u8]) -> Option<Hello> {
        while let Some((&first, rest)) = bytes.split_first() {
            if self.left_in_record == 0 {
                bytes = rest;
                if !self.read_record_header(first) {
                    return Some(Hello::NotTls);
                }
                continue;
            }
            let (taken, rest) = bytes.split_at(bytes.len().min(self.left_in_record));
            bytes = rest;
            self.left_in_record -= taken.len();
            self.message.extend_from_slice(taken);
            if let Some(hello) = self.read_message() {
                return Some(hello);
            }
        }
        None
    }

    fn read_record_header(&mut self, byte: u8) -> bool {
        self.record_header.push(byte);
        match self.record_header[..] {
            [HANDSHAKE_RECORD] | [_, 3] | [_, _, _] | [_, _, _, _] => true,
            [_, _, _, high, low] => {
                self.record_header.clear();
                self.left_in_record = u16::from_be_bytes([high, low]).into();
                self.left_in_record > 0
            }
            _ => false,
        }
    }

    fn read_message(&self) -> Option<Hello> {
        let mut message = Cursor(&self.message);
        if message.take(1)? != [CLIENT_HELLO] {
            return Some(Hello::NotTls);
        }
        match message.number(3)? {
            len if len > LIMIT => Some(Hello::TooLong),
            len => Some(server_name(Cursor(message.take(len)?)).unwrap_or(Hello::NotTls)),
        }
    }
}

fn server_name(mut hello: Cursor<'_>) -> Option<Hello> {
    hello.take(2 + 32)?; // version, random
    hello.vector(1)?; // session id
    hello.vector(2)?; // cipher suites
    hello.vector(1)?; // compression methods
    if hello.0.is_empty() {
        return Some(Hello::NoName);
    }
    let mut extensions = hello.last_vector(2)?;
    let mut found = Hello::NoName;
    while !extensions.0.is_empty() {
        let kind = extensions.take(2)?;
        let extension = extensions.vector(2)?;
        if kind == SERVER_NAME {
            // With two names a server might pick the one that we did not.
            let mut names = extension.last_vector(2)?;
            if found != Hello::NoName || names.take(1)? != [0] {
                return None;
            }
            found = match HostName::from_wire(without_port(names.last_vector(2)?.0)) {
                Ok(name) => Hello::Name(name),
                Err(_) => return Some(Hello::NoName),
            };
        }
    }
    Some(found)
}

/// Some clients send `name:443`, which the RFC forbids and servers take.
fn without_port(name: &[u8]) -> &[u8] {
    let is_port =
        |text: &[u8]| (1..=5).contains(&text.len()) && text.iter().all(u8::is_ascii_digit);
    match name.iter().position(|byte| *byte == b':') {
        Some(colon) if is_port(&name[colon + 1..]) => &name[..colon],
        _ => name,
    }
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(
            self.take(width)?
                .iter()
                .fold(0, |number, byte| number << 8 | usize::from(*byte)),
        )
    }

    /// Bytes behind a length that is `width` bytes wide.
    fn vector(&mut self, width: usize) -> Option<Self> {
        let len = self.number(width)?;
        self.take(len).map(Self)
    }

    /// Like `vector`, but nothing may follow the bytes.
    fn last_vector(mut self, width: usize) -> Option<Self> {
        self.vector(width).filter(|_| self.0.is_empty())
    }
}
