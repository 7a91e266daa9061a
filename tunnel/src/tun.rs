//! The TUN device. Every `unsafe` block in Postern is here.
#![allow(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::errno::Errno;
use nix::libc;

use crate::error::{During, Error};

pub struct Tun {
    file: File,
    offloads: bool,
}

impl Tun {
    /// Makes the device, or takes over one that was left persistent. It goes when this closes.
    pub fn open(name: &str) -> Result<Self, Error> {
        let file = OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
        let mut tun = Self { file: file.during("open /dev/net/tun")?, offloads: false };
        match tun.attach(name) {
            Err(Errno::EBUSY) => Err(io::Error::other("another process holds it; is Postern already running here?")),
            other => other.map_err(io::Error::from),
        }
        .during(&format!("create the network device {name}"))?;

        match tun.set(libc::TUNSETOFFLOAD, libc::TUN_F_CSUM | libc::TUN_F_TSO4) {
            Ok(()) => tun.offloads = true,
            Err(cause) => tracing::warn!("the kernel refuses TUN offloads ({cause}); going on without, more slowly"),
        }
        Ok(tun)
    }

    /// Keeps the device and its routes after this process ends, so that open connections outlive a restart.
    pub fn persist(&self) -> Result<(), Error> {
        self.set(libc::TUNSETPERSIST, 1).during("make the TUN device persistent")
    }

    pub(crate) fn has_offloads(&self) -> bool {
        self.offloads
    }

    pub(crate) fn read(&self, frame: &mut [u8]) -> io::Result<usize> {
        (&self.file).read(frame)
    }

    pub(crate) fn write(&self, frame: &[IoSlice<'_>]) -> io::Result<usize> {
        (&self.file).write_vectored(frame)
    }

    fn attach(&self, name: &str) -> nix::Result<()> {
        // SAFETY: `ifreq` is plain data, for which all zeroes is a value.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *slot = byte as libc::c_char;
        }
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
        // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
        Errno::result(unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) }).map(drop)
    }

    fn set(&self, setting: libc::Ioctl, value: libc::c_uint) -> nix::Result<()> {
        // SAFETY: the settings that this file passes take their argument by value, and touch no memory of ours.
        Errno::result(unsafe { libc::ioctl(self.file.as_raw_fd(), setting, libc::c_ulong::from(value)) }).map(drop)
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
