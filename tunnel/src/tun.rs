//! The TUN device. Every `unsafe` block in Postern is here.
#![allow(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::errno::Errno;
use nix::libc;
use nix::net::if_::if_nametoindex;

use crate::error::{During, Error};
use crate::offload::Merging;
use crate::shard;

pub struct Tun {
    file: File,
    pub(crate) merging: Merging,
}

impl Tun {
    /// Makes the device, or takes over one that was left persistent. Unless persistent, the device goes when it is
    /// closed.
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::open_with(name, 0).inspect(Self::warn_of_no_offloads)
    }

    /// Makes the device with a queue for each of `count` shards, or with one if the kernel will not sort packets.
    pub fn open_queues(name: &str, count: usize) -> Result<Vec<Self>, Error> {
        let program = match (count > 1).then(|| load(&shard::QUEUE_STEERING_PROGRAM)) {
            Some(Ok(program)) => program,
            refused => {
                let tun = Self::open(name)?;
                if let Some(Err(cause)) = refused {
                    tracing::warn!("going on with one thread, since more need CAP_BPF ({cause})");
                }
                return Ok(vec![tun]);
            }
        };
        // Without `IFF_TUN_EXCL` a second gateway would add its queues to the first one's device.
        let first = Self::open_with(name, libc::IFF_MULTI_QUEUE | libc::IFF_TUN_EXCL)
            .inspect(Self::warn_of_no_offloads)?;
        let program = program.as_raw_fd();
        // SAFETY: TUNSETSTEERINGEBPF reads one `int`, which outlives the call.
        Errno::result(unsafe {
            libc::ioctl(
                first.file.as_raw_fd(),
                libc::TUNSETSTEERINGEBPF,
                &raw const program,
            )
        })
        .during("share packets among threads")?;
        [Ok(first)]
            .into_iter()
            .chain((1..count).map(|_| Self::open_with(name, libc::IFF_MULTI_QUEUE)))
            .collect()
    }

    fn open_with(name: &str, flags: libc::c_int) -> Result<Self, Error> {
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun");
        let mut tun = Self {
            file: file.during("open /dev/net/tun")?,
            merging: Merging::Nothing,
        };
        match tun.attach(name, flags) {
            // `EINVAL` is for a device that is there with another number of queues.
            Err(Errno::EBUSY | Errno::EINVAL) if if_nametoindex(name).is_ok() => Err(
                io::Error::other("another process holds it; is Postern already running here?"),
            ),
            other => other.map_err(io::Error::from),
        }
        .during(&format!("create the network device {name}"))?;
        // A kernel that can hand over merged UDP also accepts it. Only accepting is wanted, so the offload is tested
        // and turned off again.
        let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4;
        let takes_udp = tun
            .set(
                libc::TUNSETOFFLOAD,
                tcp | libc::TUN_F_USO4 | libc::TUN_F_USO6,
            )
            .is_ok();
        if tun.set(libc::TUNSETOFFLOAD, tcp).is_ok() {
            tun.merging = if takes_udp {
                Merging::TcpAndUdp
            } else {
                Merging::Tcp
            };
        }
        Ok(tun)
    }

    fn warn_of_no_offloads(&self) {
        if self.merging == Merging::Nothing {
            tracing::warn!("the kernel refuses TUN offloads; going on without, more slowly");
        }
    }

    /// Keeps the device and its routes after this process ends, so that open connections outlive a restart.
    pub fn persist(&self) -> Result<(), Error> {
        self.set(libc::TUNSETPERSIST, 1)
            .during("make the TUN device persistent")
    }

    pub(crate) fn try_clone(&self) -> Result<Self, Error> {
        Ok(Self {
            file: self.file.try_clone().during("share the TUN device")?,
            merging: self.merging,
        })
    }

    pub(crate) fn read(&self, frame: &mut [u8]) -> io::Result<usize> {
        (&self.file).read(frame)
    }

    pub(crate) fn write(&self, frame: &[IoSlice<'_>]) -> io::Result<usize> {
        (&self.file).write_vectored(frame)
    }

    fn attach(&self, name: &str, flags: libc::c_int) -> nix::Result<()> {
        // SAFETY: `ifreq` is plain data, for which all zeroes is a value.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1]
            .iter_mut()
            .zip(name.bytes())
        {
            *slot = byte as libc::c_char;
        }
        request.ifr_ifru.ifru_flags =
            (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR | flags) as libc::c_short;
        // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
        Errno::result(unsafe {
            libc::ioctl(self.file.as_raw_fd(), libc::TUNSETIFF, &raw mut request)
        })
        .map(drop)
    }

    fn set(&self, setting: libc::Ioctl, value: libc::c_uint) -> nix::Result<()> {
        // SAFETY: the settings that this file passes take their argument by value, and touch no memory of ours.
        Errno::result(unsafe {
            libc::ioctl(self.file.as_raw_fd(), setting, libc::c_ulong::from(value))
        })
        .map(drop)
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Hands the kernel an eBPF program of the plainest kind, a socket filter.
fn load(steps: &[[u8; 8]]) -> nix::Result<OwnedFd> {
    const PROG_LOAD: libc::c_long = 5;
    /// The start of `bpf_attr`. The kernel takes the rest as zero.
    #[repr(C)]
    struct Request {
        kind: u32,
        count: u32,
        steps: u64,
        licence: u64,
    }
    let count = steps.len() as u32;
    let steps = steps.as_ptr() as u64;
    let licence = c"Apache-2.0".as_ptr() as u64;
    let request = Request {
        kind: 1,
        count,
        steps,
        licence,
    };
    // SAFETY: the kernel only reads the request, its steps and its licence, which all outlive the call.
    let program = Errno::result(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            PROG_LOAD,
            &raw const request,
            size_of::<Request>(),
        )
    })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(program as libc::c_int) })
}
