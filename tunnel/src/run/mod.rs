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
use crate::engine::{Call, Doorman, Engine, Filter, Identity, Knock};
use crate::error::{During, Error};
use crate::{PrivateKey, Shard, Socket, Tun};

/// How often an engine and its doorman must be ticked.
pub const TICK: Duration = Duration::from_millis(250);
/// How many handshakes wait for each thread. Those that find no room at the door are lost, and their callers try again.
const HANDSHAKES_WAITING: usize = 256;

/// A running tunnel. Dropping it stops the threads, and closes the device and the sockets.
pub struct Tunnel<F> {
    workers: Vec<Mailbox<Sender<Command<F>>>>,
    threads: Vec<JoinHandle<()>>,
}

/// A way to a worker, and the bell that makes it look.
struct Mailbox<S>(S, Arc<EventFd>);

impl<F: Filter> Tunnel<F> {
    /// With a thread for each pair, in the order of [`Tun::open_queues`] and [`Socket::into_group`].
    pub fn start(
        pairs: Vec<(Tun, Socket)>,
        key: PrivateKey,
        mut filter: impl FnMut() -> Result<F, Error>,
    ) -> Result<Self, Error> {
        let mut tunnel = Self { workers: Vec::new(), threads: Vec::new() };
        let (identity, count) = (Arc::new(Identity::new(key)), pairs.len());
        let ((door, knocks), mut behind_the_door) = (mpsc::sync_channel(HANDSHAKES_WAITING), Vec::new());
        for (index, (tun, socket)) in pairs.into_iter().enumerate() {
            let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC).during("start")?);
            let ((commander, commands), (caller, calls)) = (mpsc::channel(), mpsc::sync_channel(HANDSHAKES_WAITING));
            let engine = Engine::new(identity.clone(), Shard { index, count }, filter()?, tun.merging);
            let kernel = Kernel { tun, socket: Arc::new(socket), door: door.clone() };
            behind_the_door.push((Mailbox(caller, bell.clone()), kernel.socket.clone()));
            tunnel.workers.push(Mailbox(commander, bell.clone()));
            tunnel.spawn(format!("tunnel-{index}"), move || {
                if let Err(cause) = Worker::new(engine, kernel).run(&Inputs { commands, calls, bell }) {
                    tracing::error!("the tunnel stopped: {cause}");
                }
            })?;
        }
        tunnel.spawn("handshakes".into(), move || keep_door(Doorman::new(identity), &knocks, &behind_the_door))?;
        Ok(tunnel)
    }

    /// Runs `change` on every shard, between two batches. What it makes a filter inject is sent before the next runs.
    pub async fn with<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Engine<F>) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>, Error> {
        let ask = |worker: &Mailbox<Sender<Command<F>>>| {
            let ((reply, result), change) = (oneshot::channel(), change.clone());
            worker.send(Command::Run(Box::new(|engine| drop(reply.send(change(engine))))));
            result
        };
        let (asked, mut results): (Vec<_>, _) = (self.workers.iter().map(ask).collect(), Vec::new());
        for result in asked {
            results.push(result.await.map_err(|_| Error::Stopped)?);
        }
        Ok(results)
    }

    fn spawn(&mut self, name: String, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        self.threads.push(std::thread::Builder::new().name(name).spawn(work).during("start the tunnel's thread")?);
        Ok(())
    }
}

impl<F> Drop for Tunnel<F> {
    fn drop(&mut self) {
        self.workers.iter().for_each(|worker| worker.send(Command::Stop));
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl<T> Mailbox<Sender<T>> {
    /// A command for a thread that has ended is dropped, which its sender notices.
    fn send(&self, message: T) {
        let _ = self.0.send(message);
        let _ = self.1.write(1);
    }
}

/// Ends with the last worker.
fn keep_door(mut doorman: Doorman, knocks: &Receiver<Knock>, workers: &[(Mailbox<SyncSender<Call>>, Arc<Socket>)]) {
    loop {
        let knock = knocks.recv_timeout(TICK);
        doorman.tick(Instant::now());
        let knock = match knock {
            Ok(knock) => knock,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let send_cookie = |cookie: &[u8]| workers[0].1.send(knock.path, cookie, cookie.len());
        if let Some((shard, call)) = doorman.admit(knock, send_cookie) {
            let (Mailbox(calls, bell), _) = &workers[shard];
            // Waiting loses knocks instead, on which no arithmetic has been spent.
            let _ = calls.send(call);
            let _ = bell.write(1);
        }
    }
}
