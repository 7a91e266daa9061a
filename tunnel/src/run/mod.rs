//! A tunnel's threads: one for each shard of the peers, and one that screens handshakes for them all.

mod backlog;
mod worker;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::oneshot;

use self::worker::{Command, Inputs, Kernel, Worker};
use crate::engine::{Engine, Filter, HandshakeGate, Identity, Initiation, PeerInitiation};
use crate::error::{During, Error};
use crate::{PrivateKey, Shard, Socket, Tun};

/// How often an engine and its handshake gate must be ticked.
pub const TICK: Duration = Duration::from_millis(250);
/// How many handshakes may wait for each thread. When the gate's queue is full, initiations are dropped and their
/// senders retry.
const HANDSHAKE_QUEUE_LEN: usize = 256;

/// A running tunnel. Dropping it stops the threads, and closes the device and the sockets.
pub struct Tunnel<F> {
    workers: Vec<Mailbox<Sender<Command<F>>>>,
    threads: Vec<JoinHandle<()>>,
}

/// A channel to a worker, and the eventfd that wakes the worker.
struct Mailbox<S>(S, Arc<EventFd>);

impl<F: Filter> Tunnel<F> {
    /// Starts a thread for each pair, in the order of [`Tun::open_queues`] and [`Socket::into_group`].
    pub fn start(
        pairs: Vec<(Tun, Socket)>,
        key: PrivateKey,
        mut filter: impl FnMut() -> Result<F, Error>,
    ) -> Result<Self, Error> {
        let mut tunnel = Self {
            workers: Vec::new(),
            threads: Vec::new(),
        };
        let identity = Arc::new(Identity::new(key));
        let count = pairs.len();
        let (gate, initiations) = mpsc::sync_channel(HANDSHAKE_QUEUE_LEN);
        let mut gate_outputs = Vec::new();
        for (index, (tun, socket)) in pairs.into_iter().enumerate() {
            let wakeup = Arc::new(
                EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)
                    .during("start")?,
            );
            let (command_sender, commands) = mpsc::channel();
            let (initiation_sender, peer_initiations) = mpsc::sync_channel(HANDSHAKE_QUEUE_LEN);
            let engine = Engine::new(
                identity.clone(),
                Shard { index, count },
                filter()?,
                tun.merging,
            );
            let kernel = Kernel {
                tun,
                socket: Arc::new(socket),
                gate: gate.clone(),
            };
            gate_outputs.push((
                Mailbox(initiation_sender, wakeup.clone()),
                kernel.socket.clone(),
            ));
            tunnel.workers.push(Mailbox(command_sender, wakeup.clone()));
            tunnel.spawn(format!("tunnel-{index}"), move || {
                if let Err(cause) = Worker::new(engine, kernel).run(&Inputs {
                    commands,
                    peer_initiations,
                    wakeup,
                }) {
                    tracing::error!("the tunnel stopped: {cause}");
                }
            })?;
        }
        tunnel.spawn("handshakes".into(), move || {
            run_handshake_gate(HandshakeGate::new(identity), &initiations, &gate_outputs)
        })?;
        Ok(tunnel)
    }

    /// Runs `change` on every shard, between two batches. What it makes a filter inject is sent before the next runs.
    pub async fn with<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Engine<F>) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>, Error> {
        let ask = |worker: &Mailbox<Sender<Command<F>>>| {
            let (reply, result) = oneshot::channel();
            let change = change.clone();
            worker.send(Command::Run(Box::new(|engine| {
                drop(reply.send(change(engine)))
            })));
            result
        };
        let asked: Vec<_> = self.workers.iter().map(ask).collect();
        let mut results = Vec::new();
        for result in asked {
            results.push(result.await.map_err(|_| Error::Stopped)?);
        }
        Ok(results)
    }

    fn spawn(&mut self, name: String, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        self.threads.push(
            std::thread::Builder::new()
                .name(name)
                .spawn(work)
                .during("start the tunnel's thread")?,
        );
        Ok(())
    }
}

impl<F> Drop for Tunnel<F> {
    fn drop(&mut self) {
        self.workers
            .iter()
            .for_each(|worker| worker.send(Command::Stop));
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}

impl<T> Mailbox<Sender<T>> {
    /// A command for a thread that has ended is dropped, which its sender notices.
    fn send(&self, message: T) {
        let _ = self.0.send(message);
        let _ = self.1.write(1);
    }
}

/// Screens initiations until the last worker has ended.
fn run_handshake_gate(
    mut gate: HandshakeGate,
    initiations: &Receiver<Initiation>,
    workers: &[(Mailbox<SyncSender<PeerInitiation>>, Arc<Socket>)],
) {
    loop {
        let initiation = initiations.recv_timeout(TICK);
        gate.tick(Instant::now());
        let initiation = match initiation {
            Ok(initiation) => initiation,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let send_cookie = |cookie: &[u8]| workers[0].1.send(initiation.path, cookie, cookie.len());
        if let Some((shard, admitted)) = gate.admit(initiation, send_cookie) {
            let (Mailbox(peer_initiations, wakeup), _) = &workers[shard];
            // Blocking here drops initiations at the gate's queue instead, before any cryptography is spent on them.
            let _ = peer_initiations.send(admitted);
            let _ = wakeup.write(1);
        }
    }
}
