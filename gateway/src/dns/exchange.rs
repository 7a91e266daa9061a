//! One question to one upstream resolver, asked as glibc asks it.
//!
//! Each query is made afresh, so nothing of a node's own message leaves but a name and a type.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use hickory_proto::op::{Header, Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::Record;
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::LARGEST_DATAGRAM;

/// The wait before a query is resent. It doubles with each datagram that gets no answer.
const FIRST_RESEND: Duration = Duration::from_secs(1);

/// An answer that says what there is, or that there is nothing.
pub struct Reply {
    pub name_exists: bool,
    pub answers: Vec<Record>,
    pub authorities: Vec<Record>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("does not answer")]
    Silent,
    #[error("cannot be reached ({0})")]
    Unreachable(io::ErrorKind),
    #[error("answers \"{0}\"")]
    Declines(ResponseCode),
    #[error("does not resolve names for this host")]
    NotRecursive,
    #[error("sends an answer that cannot be read")]
    Garbled,
    #[error("sends an answer that is cut short")]
    Truncated,
}

/// Asks `server`. There is no timeout here: the caller sets one.
pub async fn ask(server: SocketAddr, question: &Query) -> Result<Reply, Failure> {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(question.clone());
    // The first query has no EDNS, which some resolvers and firewalls choke on.
    match over_udp(server, &query).await {
        Err(Failure::Truncated) => {}
        outcome => return outcome,
    }
    // Some networks block DNS over TCP, so UDP with EDNS is tried at the same time.
    let mut with_edns = query.clone();
    with_edns
        .edns
        .get_or_insert_default()
        .set_max_payload(LARGEST_DATAGRAM);
    match select(
        pin!(over_tcp(server, &query)),
        pin!(over_udp(server, &with_edns)),
    )
    .await
    {
        Either::Left((Ok(reply), _)) | Either::Right((Ok(reply), _)) => Ok(reply),
        Either::Left((Err(_), udp)) => udp.await,
        Either::Right((Err(_), tcp)) => tcp.await,
    }
}

/// Each query has a port of its own, so that a forger has to guess the port as well as the id.
async fn over_udp(server: SocketAddr, query: &Message) -> Result<Reply, Failure> {
    let any: IpAddr = if server.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    let request = query.to_vec().map_err(io::Error::other)?;
    let mut buffer = vec![0; 4096];
    let mut resend_timeout = FIRST_RESEND;
    loop {
        socket.send(&request).await?;
        let receive = async {
            loop {
                let len = socket.recv(&mut buffer).await?;
                if let Some(outcome) = read(&buffer[..len], query) {
                    return outcome;
                }
            }
        };
        if let Ok(outcome) = timeout(resend_timeout, receive).await {
            return outcome;
        }
        resend_timeout *= 2;
    }
}

async fn over_tcp(server: SocketAddr, query: &Message) -> Result<Reply, Failure> {
    let mut stream = TcpStream::connect(server).await?;
    stream
        .write_all(&super::framed(&query.to_vec().map_err(io::Error::other)?))
        .await?;
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    read(&message, query).unwrap_or(Err(Failure::Garbled))
}

/// Parses a reply, or returns `None` if it does not answer `query`. What follows the answers is not needed, and need
/// not be valid.
fn read(message: &[u8], query: &Message) -> Option<Result<Reply, Failure>> {
    let mut decoder = BinDecoder::new(message);
    let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
    let questions = Message::read_queries(&mut decoder, counts.queries.into()).ok()?;
    let declines = !matches!(
        metadata.response_code,
        ResponseCode::NoError | ResponseCode::NXDomain
    );
    // Some resolvers leave the question out when they have no answer to give.
    let is_ours =
        questions == query.queries || (questions.is_empty() && (declines || metadata.truncation));
    if metadata.id != query.metadata.id
        || metadata.message_type != MessageType::Response
        || !is_ours
    {
        return None;
    }
    let mut records = |count: u16| {
        (0..count)
            .map_while(|_| Record::read(&mut decoder).ok())
            .collect::<Vec<_>>()
    };
    let answers = records(counts.answers);
    let authorities = records(counts.authorities);
    let name_exists = metadata.response_code == ResponseCode::NoError;
    let is_a_referral = name_exists
        && answers.is_empty()
        && !metadata.recursion_available
        && !metadata.authoritative;
    Some(if declines {
        Err(Failure::Declines(metadata.response_code))
    } else if metadata.truncation {
        Err(Failure::Truncated)
    } else if answers.len() < counts.answers.into() {
        Err(Failure::Garbled)
    } else if is_a_referral {
        Err(Failure::NotRecursive)
    } else {
        Ok(Reply {
            name_exists,
            answers,
            authorities,
        })
    })
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Unreachable(cause.kind())
    }
}
