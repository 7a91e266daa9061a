//! A stretch of time in which a hub knows that no other has given it up for dead.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::Instant;

use crate::keys::new_id;
use crate::lock;

/// Once it is over it stays over.
pub struct Term {
    pub id: String,
    /// By both clocks: one stands still while the machine is suspended, and the other can be set back.
    deadline: Mutex<Option<(Instant, SystemTime)>>,
    is_over: watch::Sender<bool>,
}

impl Term {
    /// For a hub that is alone.
    pub fn endless() -> Arc<Self> {
        Self { id: new_id(), deadline: Mutex::default(), is_over: watch::Sender::default() }.into()
    }

    pub fn of(life: Duration) -> Arc<Self> {
        let term = Self::endless();
        *lock(&term.deadline) = Some((Instant::now() + life, SystemTime::now() + life));
        term
    }

    /// The new life counts from before `renewal` began, so it ends here before it does for anyone else.
    pub async fn extend<E>(&self, life: Duration, renewal: impl Future<Output = Result<(), E>>) -> Result<(), E> {
        let later = (Instant::now() + life, SystemTime::now() + life);
        renewal.await?;
        if self.lasts() {
            *lock(&self.deadline) = Some(later);
        }
        Ok(())
    }

    pub fn lasts(&self) -> bool {
        if lock(&self.deadline).is_some_and(|(steady, wall)| Instant::now() >= steady || SystemTime::now() >= wall) {
            self.end();
        }
        !*self.is_over.borrow()
    }

    pub fn end(&self) {
        self.is_over.send_if_modified(|is_over| !std::mem::replace(is_over, true));
    }

    /// Ready at the deadline. One task must wait for this, to wake those that [`Self::run`].
    pub async fn run_out(&self) {
        while self.lasts() {
            let Some((deadline, _)) = *lock(&self.deadline) else { return std::future::pending().await };
            tokio::time::sleep_until(deadline).await;
        }
    }

    /// The clock is read before each step of `work`, so a process that was frozen takes none when it wakes too late.
    pub async fn run<T>(self: Arc<Self>, work: impl Future<Output = T>) -> Option<T> {
        let mut is_over = self.is_over.subscribe();
        let (mut work, mut end) = (pin!(work), pin!(async { drop(is_over.wait_for(|is_over| *is_over).await) }));
        poll_fn(|context| match self.lasts() && end.as_mut().poll(context).is_pending() {
            true => work.as_mut().poll(context).map(Some),
            false => Poll::Ready(None),
        })
        .await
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
        for (deadline, acts) in
            [((steady + LIFE, wall + LIFE), true), ((steady, wall + LIFE), false), ((steady + LIFE, wall), false)]
        {
            let (term, (wake, woken)) = (Term::of(LIFE), oneshot::channel());
            let mut work = pin!(term.clone().run(woken));
            assert!(work.as_mut().now_or_never().is_none());
            *lock(&term.deadline) = Some(deadline);
            wake.send(()).unwrap();
            assert_eq!(work.now_or_never().unwrap().is_some(), acts);
        }
    }

    #[test]
    fn a_renewal_that_comes_late_does_not_bring_a_term_back() {
        let term = Term::of(Duration::ZERO);
        term.extend(LIFE, async { Ok::<_, ()>(()) }).now_or_never().unwrap().unwrap();
        assert!(!term.lasts());
    }
}
