//! A stretch of time in which a hub knows that no other has given it up for dead.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use postern_os::random::new_id;
use tokio::sync::watch;
use tokio::time::Instant;

/// Once a lease is over, it stays over.
pub struct Lease {
    pub id: String,
    /// The deadline is kept by two clocks: one stands still while the machine is suspended, and the other can be set back.
    deadline: Mutex<Option<(Instant, SystemTime)>>,
    is_over: watch::Sender<bool>,
}

impl Lease {
    /// For a hub that is alone.
    pub fn endless() -> Arc<Self> {
        Self {
            id: new_id(),
            deadline: Mutex::default(),
            is_over: watch::Sender::default(),
        }
        .into()
    }

    pub fn of(life: Duration) -> Arc<Self> {
        let lease = Self::endless();
        *lease.deadline.lock() = Some((Instant::now() + life, SystemTime::now() + life));
        lease
    }

    /// The new life counts from before `renewal` began, so it ends here before it does for anyone else.
    pub async fn extend<E>(
        &self,
        life: Duration,
        renewal: impl Future<Output = Result<(), E>>,
    ) -> Result<(), E> {
        let later = (Instant::now() + life, SystemTime::now() + life);
        renewal.await?;
        if self.lasts() {
            *self.deadline.lock() = Some(later);
        }
        Ok(())
    }

    pub fn lasts(&self) -> bool {
        if self
            .deadline
            .lock()
            .is_some_and(|(steady, wall)| Instant::now() >= steady || SystemTime::now() >= wall)
        {
            self.end();
        }
        !*self.is_over.borrow()
    }

    pub fn end(&self) {
        self.is_over
            .send_if_modified(|is_over| !std::mem::replace(is_over, true));
    }

    /// Ready at the deadline. One task must wait for this, to wake those that [`Self::run`].
    pub async fn run_out(&self) {
        while self.lasts() {
            let Some((deadline, _)) = *self.deadline.lock() else {
                return std::future::pending().await;
            };
            tokio::time::sleep_until(deadline).await;
        }
    }

    /// The clock is read before each step of `work`, so a process that was frozen takes none when it wakes too late.
    pub fn run<T>(
        self: Arc<Self>,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = Option<T>> {
        // Boxed here, since an `async fn` would hold room for `work` twice.
        let mut work = Box::pin(work);
        async move {
            let mut is_over = self.is_over.subscribe();
            let mut end = pin!(async { drop(is_over.wait_for(|is_over| *is_over).await) });
            poll_fn(|context| {
                let lasts = self.lasts() && end.as_mut().poll(context).is_pending();
                if lasts {
                    work.as_mut().poll(context).map(Some)
                } else {
                    Poll::Ready(None)
                }
            })
            .await
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    const LIFE: Duration = Duration::from_secs(3600);

    #[test]
    fn work_that_is_ready_takes_no_step_once_either_clock_has_passed_the_deadline() {
        let (steady, wall) = (Instant::now(), SystemTime::now());
        for (deadline, acts) in [
            ((steady + LIFE, wall + LIFE), true),
            ((steady, wall + LIFE), false),
            ((steady + LIFE, wall), false),
        ] {
            let (lease, (wake, woken)) = (Lease::of(LIFE), oneshot::channel());
            let mut work = pin!(lease.clone().run(woken));
            assert!(work.as_mut().now_or_never().is_none());
            *lease.deadline.lock() = Some(deadline);
            wake.send(()).unwrap();
            assert_eq!(work.now_or_never().unwrap().is_some(), acts);
        }
    }

    #[test]
    fn a_renewal_that_comes_late_does_not_bring_a_lease_back() {
        let lease = Lease::of(Duration::ZERO);
        lease
            .extend(LIFE, async { Ok::<_, ()>(()) })
            .now_or_never()
            .unwrap()
            .unwrap();
        assert!(!lease.lasts());
    }
}
