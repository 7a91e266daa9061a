//! A thread that moves packets. Each batch runs to completion, with no hand-over to another.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::EventFd;

use super::TICK;
use super::backlog::{self, Backlog};
use crate::engine::{Engine, Filter, Initiation, Path, PeerInitiation, Wire};
use crate::udp::{self, Inbox};
use crate::{Socket, Tun, offload};

/// How much one direction handles before the other has its turn.
const TURN_BYTES: usize = 256 << 10;
/// How many reads one turn makes. With long runs that is far more than `TURN_BYTES`, so that packets wait in the
/// backlog and not in the kernel.
const TURN_READS: usize = 128;
/// A handshake takes a third of a millisecond. While packets are waiting, handshakes are this far apart.
const HANDSHAKE_INTERVAL: Duration = Duration::from_millis(1);

type Change<F> = Box<dyn FnOnce(&mut Engine<F>) + Send>;

pub enum Command<F> {
    Run(Change<F>),
    Stop,
}

/// What a worker receives from other threads.
pub struct Inputs<F> {
    pub commands: Receiver<Command<F>>,
    pub peer_initiations: Receiver<PeerInitiation>,
    pub wakeup: Arc<EventFd>,
}

pub struct Kernel {
    pub tun: Tun,
    pub socket: Arc<Socket>,
    pub gate: SyncSender<Initiation>,
}

impl Wire for &Kernel {
    fn send(&mut self, path: Path, datagrams: &[u8], stride: usize) {
        self.socket.send(path, datagrams, stride);
    }

    fn send_whole(&mut self, path: Path, datagram: &[u8]) {
        self.socket.send_whole(path, datagram);
    }

    fn deliver(&mut self, frame: &[IoSlice<'_>]) {
        if let Err(cause) = self.tun.write(frame) {
            tracing::trace!(%cause, "packet lost");
        }
    }

    fn queue_initiation(&mut self, initiation: Initiation) {
        let _ = self.gate.try_send(initiation);
    }
}

pub struct Worker<F> {
    engine: Engine<F>,
    kernel: Kernel,
    inbox: Inbox,
    frame: Box<[u8]>,
    /// Waiting runs of datagrams, each with its path and the length of its datagrams.
    datagrams: Backlog<(Path, usize)>,
    frames: Backlog<()>,
}

impl<F: Filter> Worker<F> {
    pub fn new(engine: Engine<F>, kernel: Kernel) -> Self {
        let frame = vec![0; offload::LONGEST_FRAME].into();
        Self {
            engine,
            kernel,
            inbox: Inbox::default(),
            frame,
            datagrams: Backlog::default(),
            frames: Backlog::default(),
        }
    }

    pub fn run(mut self, inputs: &Inputs<F>) -> io::Result<()> {
        let mut next_tick = Instant::now();
        let mut next_handshake = Instant::now();
        let mut has_initiations = false;
        loop {
            let has_backlog = !self.datagrams.is_empty() || !self.frames.is_empty();
            let has_reconnect = self.engine.has_reconnect_due(Instant::now());
            let has_work = has_backlog || has_initiations || has_reconnect;
            let [datagrams, frames, wakeup] =
                self.wait(&inputs.wakeup, (!has_work).then_some(next_tick))?;
            let now = Instant::now();
            if now >= next_tick {
                self.engine.tick(now, &mut &self.kernel);
                self.datagrams.trim();
                self.frames.trim();
                next_tick = now + TICK;
            }
            self.take_datagrams(datagrams, now);
            self.take_frames(frames, now)?;
            if wakeup {
                inputs.wakeup.read()?;
                has_initiations = true;
                for command in inputs.commands.try_iter() {
                    let Command::Run(change) = command else {
                        return Ok(());
                    };
                    change(&mut self.engine);
                    self.engine.apply_changes(now, &mut &self.kernel);
                }
            }
            if (has_initiations || has_reconnect)
                && (now >= next_handshake || !(datagrams || frames || has_backlog))
            {
                let admitted = inputs.peer_initiations.try_recv();
                has_initiations = admitted.is_ok();
                if let Ok(admitted) = admitted {
                    self.engine.answer_initiation(&admitted, &mut &self.kernel);
                }
                if has_initiations || self.engine.reconnect_next(now, &mut &self.kernel) {
                    next_handshake = now + HANDSHAKE_INTERVAL;
                }
            }
        }
    }

    /// With no deadline it does not wait.
    fn wait(&self, wakeup: &EventFd, deadline: Option<Instant>) -> io::Result<[bool; 3]> {
        let milliseconds = deadline.map_or(0, |at| {
            at.saturating_duration_since(Instant::now()).as_millis() as u16 + 1
        });
        let sources = [
            self.kernel.socket.as_fd(),
            self.kernel.tun.as_fd(),
            wakeup.as_fd(),
        ];
        let mut sources = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
        match poll(&mut sources, milliseconds) {
            Ok(_) | Err(Errno::EINTR) => Ok(sources.map(|source| source.any().unwrap_or(true))),
            Err(cause) => Err(cause.into()),
        }
    }

    fn take_datagrams(&mut self, is_readable: bool, now: Instant) {
        let mut wire = &self.kernel;
        let mut budget = TURN_BYTES;
        let mut handle = |(path, stride): (Path, usize), run: &[u8]| {
            run.chunks(stride)
                .for_each(|datagram| self.engine.receive(path, datagram, now, &mut wire));
        };
        for _ in (0..TURN_READS / udp::BATCH).take_while(|_| is_readable) {
            let count = self
                .kernel
                .socket
                .receive(&mut self.inbox, |path, stride, buffer, len| {
                    let weight = backlog::weight(len, len.div_ceil(stride));
                    if budget > 0 && self.datagrams.is_empty() {
                        budget = budget.saturating_sub(weight);
                        handle((path, stride), &buffer[..len]);
                    } else {
                        self.datagrams.push(
                            lane_of_datagram(&buffer[..len]),
                            (path, stride),
                            (buffer, len),
                            weight,
                        );
                    }
                });
            if !matches!(count, Ok(udp::BATCH)) {
                break;
            }
        }
        self.datagrams
            .serve(budget, |label, run| handle(label, run));
        self.engine.flush(now, &mut &self.kernel);
    }

    fn take_frames(&mut self, is_readable: bool, now: Instant) -> io::Result<()> {
        let mut budget = TURN_BYTES;
        for _ in (0..TURN_READS).take_while(|_| is_readable) {
            let len = match self.kernel.tun.read(&mut self.frame) {
                Ok(len) => len.min(self.frame.len()),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                Err(cause) => {
                    return Err(io::Error::other(format!("its device is gone ({cause})")));
                }
            };
            let frame = &mut self.frame[..len];
            let weight = backlog::weight(len, 1);
            if budget > 0 && self.frames.is_empty() {
                budget = budget.saturating_sub(weight);
                self.engine.transmit(frame, now, &mut &self.kernel);
            } else {
                self.frames
                    .push(lane_of_frame(frame), (), (&mut self.frame, len), weight);
            }
        }
        self.frames.serve(budget, |(), frame| {
            self.engine.transmit(frame, now, &mut &self.kernel)
        });
        self.engine.flush(now, &mut &self.kernel);
        Ok(())
    }
}

/// A datagram's lane is its peer. Nothing more is known of a datagram until it is decrypted.
fn lane_of_datagram(datagram: &[u8]) -> u32 {
    datagram
        .first_chunk::<8>()
        .map_or(0, |head| u32::from_le_bytes([head[5], head[6], head[7], 0]))
}

/// A frame's lane is its destination, with TCP apart, so that a node's look-ups do not wait for its own downloads
/// either.
fn lane_of_frame(frame: &[u8]) -> u32 {
    let Some(ip) = frame
        .get(offload::HEADER_LEN..)
        .and_then(<[u8]>::first_chunk::<20>)
    else {
        return 0;
    };
    u32::from_be_bytes([ip[16], ip[17], ip[18], ip[19]]) << 1 | u32::from(ip[9] == offload::TCP)
}
