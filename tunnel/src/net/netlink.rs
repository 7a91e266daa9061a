//! A netlink socket. The kernel handles a request while it is being sent, so nothing here waits.

use std::io;

use nix::sys::socket::{setsockopt, sockopt};
use rtnetlink::packet_core::{
    NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use rtnetlink::sys::Socket;

pub struct Netlink(pub Socket);

/// Any message, for a caller that only counts them.
pub struct Unread;

impl NetlinkDeserializable for Unread {
    type Error = std::convert::Infallible;

    fn deserialize(_: &NetlinkHeader, _: &[u8]) -> Result<Self, Self::Error> {
        Ok(Self)
    }
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Sends requests, and discards what earlier ones left unread.
    pub fn send(&self, requests: &[u8]) -> io::Result<()> {
        while self.0.recv(&mut &mut [0; 1][..], 0).is_ok() {}
        // The requests must fit in one datagram. Where a larger buffer is refused, the default size holds some hundreds
        // of rules.
        let _ = setsockopt(&self.0, sockopt::SndBufForce, &(requests.len() + 4096));
        self.0.send(requests, 0).map(drop)
    }

    /// Sends one short request that has one short answer, in two system calls. Nothing else may be left to read.
    pub fn ask<M: NetlinkDeserializable>(&self, request: &[u8]) -> Option<M> {
        let mut answer = [0; 1024];
        self.0.send(request, 0).ok()?;
        let len = self.0.recv(&mut &mut answer[..], 0).ok()?;
        match NetlinkMessage::deserialize(answer.get(..len)?)
            .ok()?
            .payload
        {
            NetlinkPayload::InnerMessage(message) => Some(message),
            _ => None,
        }
    }

    /// Sends requests and reads up to the first acknowledgement, error or end of a dump.
    /// `each` gets every other message.
    pub fn exchange<M: NetlinkDeserializable>(
        &self,
        requests: &[u8],
        mut each: impl FnMut(M),
    ) -> io::Result<()> {
        self.send(requests)?;
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = &datagram[..];
            while let Some(len) = rest
                .first_chunk()
                .map(|len| u32::from_ne_bytes(*len) as usize)
            {
                let (encoded, tail) = rest.split_at(len.next_multiple_of(4).clamp(4, rest.len()));
                rest = tail;
                // Other programs' rules may use what the library cannot read. Such messages are skipped.
                match NetlinkMessage::<M>::deserialize(encoded).map(|message| message.payload) {
                    Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(()),
                    Ok(NetlinkPayload::InnerMessage(message)) => each(message),
                    _ => {}
                }
            }
        }
    }
}

pub fn encode(request: impl NetlinkSerializable, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::new(
        NetlinkHeader::default(),
        NetlinkPayload::InnerMessage(request),
    );
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}
