//! Tells whether any network link has come, gone or changed, as one does with every pod.

use std::io::ErrorKind;

use nix::libc;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::netlink::Netlink;
use crate::error::{During, Error};

pub struct LinkChanges(Netlink);

impl LinkChanges {
    pub fn watch() -> Result<Self, Error> {
        let netlink = Netlink::open(NETLINK_ROUTE).during("open a netlink socket")?;
        netlink
            .0
            .add_membership(libc::RTNLGRP_LINK)
            .during("watch the links")?;
        Ok(Self(netlink))
    }

    /// Whether there was a change since the last call. The kernel tells of a link before the link carries a packet.
    pub fn take(&self) -> bool {
        let mut has_changed = false;
        loop {
            match self.0.0.recv(&mut &mut [0; 1][..], 0) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return has_changed,
                // The kernel had more to tell than the socket could hold.
                Err(_) => return true,
                Ok(_) => has_changed = true,
            }
        }
    }
}
