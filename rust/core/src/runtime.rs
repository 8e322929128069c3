//! Running jobs on several threads, with cancellation.

use std::{
    cell::Cell,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    time::{Duration, Instant},
};

use rayon::iter::{ParallelBridge, ParallelIterator};

use crate::{Error, InstructionSet, Result};

/// The maximum size in bytes of one call's solver buffers, over all its threads.
pub const MEMORY_LIMIT: usize = 2 << 30;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Execution options. They never change the result of warping.
///
/// ```
/// let runtime = facewarp_core::Runtime { thread_count: 4, ..Default::default() };
/// assert!(!(runtime.is_interrupted)());
/// ```
#[derive(Clone, Copy)]
pub struct Runtime<'a> {
    /// The default is the fastest supported set.
    pub instruction_set: InstructionSet,
    /// The maximum number of threads; the default is 1. Fewer are used if they would exceed [`MEMORY_LIMIT`].
    pub thread_count: usize,
    /// Polled on the calling thread about ten times a second. True ends the call with [`Error::Interrupted`].
    pub is_interrupted: &'a dyn Fn() -> bool,
}

impl Default for Runtime<'_> {
    fn default() -> Self {
        Self { instruction_set: InstructionSet::detect_best(), thread_count: 1, is_interrupted: &|| false }
    }
}

/// One thread's view of the cancellation state of a call.
pub(crate) struct Worker<'a> {
    is_stopped: &'a AtomicBool,
    /// On the calling thread only: the callback, and the time at which it was last polled.
    poller: Option<(&'a dyn Fn() -> bool, Cell<Instant>)>,
}

impl Worker<'_> {
    pub fn is_stopped(&self) -> bool {
        if let Some((is_interrupted, last_poll)) = &self.poller
            && last_poll.get().elapsed() >= POLL_INTERVAL
        {
            self.is_stopped.fetch_or(is_interrupted(), Relaxed);
            last_poll.set(Instant::now());
        }
        self.is_stopped.load(Relaxed)
    }
}

/// Jobs, and the state that each thread reuses from one job to the next.
pub(crate) struct Workload<I, F> {
    pub jobs: I,
    pub job_count: usize,
    pub create_state: F,
    pub state_bytes: usize,
}

impl Runtime<'_> {
    /// Calls `run_job` on each job, starting them in order.
    ///
    /// The threads belong to this call. A pool that outlived it would have no threads in a forked child.
    pub(crate) fn run_jobs<S, J: Send>(
        &self,
        workload: Workload<impl Iterator<Item = J> + Send, impl Fn() -> S + Send + Sync>,
        run_job: impl Fn(&mut S, J, &Worker) -> Result<()> + Sync,
    ) -> Result<()> {
        let Workload { mut jobs, job_count, create_state, state_bytes } = workload;
        let is_stopped = &AtomicBool::new(false);
        let caller = Worker { is_stopped, poller: Some((self.is_interrupted, Cell::new(Instant::now()))) };
        let run_job = &|state: &mut S, job, worker: &Worker| match worker.is_stopped() {
            true => Err(Error::Interrupted),
            false => run_job(state, job, worker),
        };
        let thread_count = self.thread_count.min(job_count).min(MEMORY_LIMIT / state_bytes.max(1));
        // If the operating system refuses more threads, the calling thread runs every job.
        let build_pool = || rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().ok();
        let Some(pool) = (thread_count > 1).then(build_pool).flatten() else {
            let mut state = create_state();
            return jobs.try_for_each(|job| run_job(&mut state, job, &caller));
        };
        let (sender, receiver) = mpsc::channel();
        pool.in_place_scope(|scope| {
            let run_job = |state: &mut S, job| run_job(state, job, &Worker { is_stopped, poller: None });
            scope.spawn(move |_| drop(sender.send(jobs.par_bridge().try_for_each_init(create_state, run_job))));
            loop {
                match receiver.recv_timeout(POLL_INTERVAL) {
                    Ok(outcome) if !is_stopped.load(Relaxed) => break outcome,
                    Err(mpsc::RecvTimeoutError::Timeout) => _ = caller.is_stopped(),
                    _ => break Err(Error::Interrupted),
                }
            }
        })
    }
}
