//! The thread that moves packets. Each batch runs to completion, with no lock, channel or allocation for a packet.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::oneshot;

use crate::engine::{Engine, Filter, Path, Wire};
use crate::error::{During, Error};
use crate::udp::Inbox;
use crate::{PrivateKey, Socket, Tun, offload};

const TICK: Duration = Duration::from_millis(250);
/// How much is read from the TUN device before the socket has its turn.
const TURN_BYTES: usize = 256 << 10;
const TURN_FRAMES: usize = 64;

type Change<F> = Box<dyn FnOnce(&mut Engine<F>) + Send>;

enum Command<F> {
    Run(Change<F>),
    Stop,
}

/// A running tunnel. Dropping it stops the thread, and closes the device and the socket.
pub struct Tunnel<F> {
    commands: mpsc::Sender<Command<F>>,
    wake: Arc<EventFd>,
    thread: Option<std::thread::JoinHandle<()>>,
}

impl<F: Filter> Tunnel<F> {
    pub fn start(tun: Tun, socket: Socket, key: PrivateKey, filter: F) -> Result<Self, Error> {
        let wake = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC).during("start")?);
        let (commands, inbox) = mpsc::channel();
        let engine = Engine::new(key, filter, tun.has_offloads());
        let mut worker = Worker { engine, kernel: Kernel { tun, socket }, commands: inbox, wake: wake.clone() };
        let thread = std::thread::Builder::new().name("tunnel".into()).spawn(move || {
            if let Err(cause) = worker.run() {
                tracing::error!("the tunnel stopped: {cause}");
            }
        });
        Ok(Self { commands, wake, thread: Some(thread.during("start the tunnel's thread")?) })
    }

    /// Runs `change` between two batches. What it makes the filter inject is sent before the next call runs.
    pub async fn with<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Engine<F>) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, result) = oneshot::channel();
        self.send(Command::Run(Box::new(|engine| drop(reply.send(change(engine))))));
        result.await.map_err(|_| Error::Stopped)
    }
}

impl<F> Tunnel<F> {
    /// A command for a thread that has ended is dropped, which its sender notices.
    fn send(&self, command: Command<F>) {
        let _ = self.commands.send(command);
        let _ = self.wake.write(1);
    }
}

impl<F> Drop for Tunnel<F> {
    fn drop(&mut self) {
        self.send(Command::Stop);
        let _ = self.thread.take().map(std::thread::JoinHandle::join);
    }
}

struct Kernel {
    tun: Tun,
    socket: Socket,
}

impl Wire for &Kernel {
    fn send(&mut self, path: Path, datagrams: &[u8], stride: usize) {
        self.socket.send(path, datagrams, stride);
    }

    fn deliver(&mut self, frame: &[IoSlice<'_>]) {
        if let Err(cause) = self.tun.write(frame) {
            tracing::trace!(%cause, "packet lost");
        }
    }
}

struct Worker<F> {
    engine: Engine<F>,
    kernel: Kernel,
    commands: mpsc::Receiver<Command<F>>,
    wake: Arc<EventFd>,
}

impl<F: Filter> Worker<F> {
    fn run(&mut self) -> io::Result<()> {
        let mut inbox = Inbox::default();
        let mut frame = vec![0; offload::HEADER_LEN + usize::from(u16::MAX)];
        let mut next_tick = Instant::now();
        loop {
            let [datagrams, frames, commands] = self.wait()?;
            let now = Instant::now();
            if now >= next_tick {
                self.engine.tick(now, &mut &self.kernel);
                next_tick = now + TICK;
            }
            if datagrams {
                self.read_socket(&mut inbox, now);
            }
            if frames {
                self.read_tun(&mut frame, now)?;
            }
            if commands {
                self.wake.read()?;
                for command in self.commands.try_iter() {
                    let Command::Run(change) = command else { return Ok(()) };
                    change(&mut self.engine);
                    self.engine.tick(now, &mut &self.kernel);
                }
            }
        }
    }

    fn wait(&self) -> io::Result<[bool; 3]> {
        let sources = [self.kernel.socket.as_fd(), self.kernel.tun.as_fd(), self.wake.as_fd()];
        let mut sources = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
        match poll(&mut sources, TICK.as_millis() as u16) {
            Ok(_) | Err(Errno::EINTR) => Ok(sources.map(|source| source.any().unwrap_or(true))),
            Err(cause) => Err(cause.into()),
        }
    }

    fn read_socket(&mut self, inbox: &mut Inbox, now: Instant) {
        let mut wire = &self.kernel;
        let each = |path: Path, datagram: &[u8]| self.engine.receive(path, datagram, now, &mut wire);
        if let Err(cause) = self.kernel.socket.receive(inbox, each) {
            tracing::trace!(%cause, "nothing received");
        }
        self.engine.flush(&mut wire);
    }

    fn read_tun(&mut self, frame: &mut [u8], now: Instant) -> io::Result<()> {
        let mut bytes = 0;
        for _ in 0..TURN_FRAMES {
            let len = match self.kernel.tun.read(frame) {
                Ok(len) => len.min(frame.len()),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                Err(cause) => return Err(io::Error::other(format!("its device is gone ({cause})"))),
            };
            self.engine.transmit(&mut frame[..len], now, &mut &self.kernel);
            bytes += len;
            if bytes >= TURN_BYTES {
                break;
            }
        }
        self.engine.flush(&mut &self.kernel);
        Ok(())
    }
}
