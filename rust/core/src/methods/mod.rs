//! The warping methods, and the dispatch on instruction set and cost width.

mod strips;
mod tree;
mod trws;
mod zow;

use crate::{
    Error, InstructionSet, MEMORY_LIMIT, Method, Result, Runtime,
    centered::Centers,
    context,
    error::check_memory,
    image::Image,
    isa::Isa,
    lanes::{CostVector, Lanes},
    params::Problem,
    plane::Label,
    runtime::Worker,
};
use {strips::StripSolver, tree::TreeSolver, trws::TrwsSolver, zow::ZowSolver};

#[derive(Default)]
pub(crate) struct Solution {
    pub energy: f64,
    /// In row-major order. It is empty unless labels were requested.
    pub labels: Vec<Label>,
    /// One for each iteration of TRW-S.
    pub lower_bounds: Vec<f64>,
}

/// The reason that a job has no solution.
enum StopReason {
    Saturated,
    Pruned,
    Interrupted,
}

type Outcome<T> = std::result::Result<T, StopReason>;

/// One source and a batch of targets. Only the tree methods take more than one target.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub source: Image<'a>,
    pub targets: &'a [Image<'a>],
    /// Empty unless the problem has a centered band.
    pub centers: Centers<'a>,
    /// For a centered band: local distances by pixel, plane row and plane column, which replace the images.
    pub cost_volume: Option<&'a [u16]>,
    /// Returns whether a result with at least this energy would be discarded.
    pub exceeds_bound: &'a dyn Fn(f64) -> bool,
    pub worker: &'a Worker<'a>,
}

impl<'a> Job<'a> {
    pub fn new(source: Image<'a>, targets: &'a [Image<'a>], worker: &'a Worker<'a>) -> Self {
        Self { source, targets, centers: Centers::default(), cost_volume: None, exceeds_bound: &|_| false, worker }
    }

    /// Solvers call this frequently, with a lower bound on every energy that they will return.
    fn check_progress(&self, lower_bound: f64) -> Outcome<()> {
        if self.worker.is_stopped() {
            return Err(StopReason::Interrupted);
        }
        if (self.exceeds_bound)(lower_bound) { Err(StopReason::Pruned) } else { Ok(()) }
    }
}

/// Returns a doubled cost if it is even, which shows that it never saturated.
fn check_unsaturated(cost: u64) -> Outcome<u64> {
    if cost.is_multiple_of(2) { Ok(cost) } else { Err(StopReason::Saturated) }
}

fn to_energy(doubled_cost: u64) -> f64 {
    doubled_cost as f64 / 2.0
}

/// A method with buffers that are reused from job to job.
trait Solve {
    /// Returns one solution for each target.
    fn solve(&mut self, job: Job) -> Outcome<Vec<Solution>>;
}

/// Above this size, the 16-bit and 32-bit solvers are not both kept.
const MAX_RETAINED_BYTES: usize = MEMORY_LIMIT / 8;
/// Targets share vectors only if the solver stays within this size.
const MAX_BATCHED_BYTES: usize = MEMORY_LIMIT / 32;

/// Solves the jobs of one problem with 16-bit costs, and repeats those that saturate with 32-bit costs.
pub(crate) struct Solver {
    problem: Problem,
    instruction_set: InstructionSet,
    needs_labels: bool,
    /// For 16 and 32 bits.
    kernels: [Option<Box<dyn Solve>>; 2],
}

impl Solver {
    pub fn new(problem: Problem, instruction_set: InstructionSet, needs_labels: bool) -> Self {
        let is_narrow = problem.is_centered() && problem.band[0] < 8;
        let instruction_set = if is_narrow { instruction_set.limit_to_256_bits() } else { instruction_set };
        Self { problem, instruction_set, needs_labels, kernels: [None, None] }
    }

    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// Returns `problem` with the batch size that has the lowest estimated time.
    pub fn select_batch_size(problem: Problem, source_count: usize, target_count: usize, runtime: &Runtime) -> Problem {
        fn select<S: Isa>(_: S, problem: Problem, target_count: usize) -> Problem {
            type Narrow<S> = CostVector<S, u16>;
            // A batch must also fit in the fewer lanes of 32-bit costs.
            let powers = 0..=CostVector::<S, u32>::LANES.ilog2();
            let count_bytes =
                |problem: &Problem| tree::count_vectors::<Narrow<S>>(problem, false) * size_of::<Narrow<S>>();
            let estimate_time = |problem: &Problem| {
                target_count.div_ceil(problem.batch_size).saturating_mul(tree::estimate_time::<Narrow<S>>(problem))
            };
            powers
                .map(|power| Problem { batch_size: 1 << power, ..problem })
                .filter(|problem| count_bytes(problem) <= MAX_BATCHED_BYTES)
                .min_by_key(estimate_time)
                .unwrap_or(problem)
        }
        let threads_per_source = runtime.thread_count.max(1).div_ceil(source_count.max(1));
        let target_count = target_count.div_ceil(threads_per_source);
        match problem.method {
            Method::Tsdp | Method::Ctsdp => {
                with_isa!(runtime.instruction_set, isa => select(isa, problem, target_count))
            }
            _ => problem,
        }
    }

    /// Returns the size of the buffers for the narrowest usable cost width, or an error if it exceeds the limit.
    pub fn count_bytes(&self) -> Result<usize> {
        fn count<S: Isa>(_: S, solver: &Solver) -> Result<usize> {
            match fits_in_lanes::<CostVector<S, u16>>(&solver.problem) {
                true => solver.count_kernel_bytes::<CostVector<S, u16>>(),
                false => solver.count_kernel_bytes::<CostVector<S, u32>>(),
            }
        }
        with_isa!(self.instruction_set, isa => count(isa, self))
    }

    /// Returns one solution for each target, or none if the job was pruned.
    pub fn solve(&mut self, job: Job) -> Result<Vec<Solution>> {
        fn solve_with_fallback<S: Isa>(isa: S, solver: &mut Solver, job: Job) -> Result<Outcome<Vec<Solution>>> {
            match solver.run_kernel::<CostVector<S, u16>>(isa, job)? {
                Err(StopReason::Saturated) => solver.run_kernel::<CostVector<S, u32>>(isa, job),
                outcome => Ok(outcome),
            }
        }
        match with_isa!(self.instruction_set, isa => solve_with_fallback(isa, self, job))? {
            Ok(solutions) => Ok(solutions),
            Err(StopReason::Pruned) => Ok(Vec::new()),
            Err(StopReason::Interrupted) => Err(Error::Interrupted),
            Err(StopReason::Saturated) => Err(Error::CostOverflow),
        }
    }

    fn run_kernel<V: Lanes>(&mut self, isa: V::Isa, job: Job) -> Result<Outcome<Vec<Solution>>> {
        let Self { problem, needs_labels, .. } = *self;
        let kernel_index = V::BITS as usize / 32;
        if !fits_in_lanes::<V>(&problem) {
            return Ok(Err(StopReason::Saturated));
        }
        if let Some(kernel) = &mut self.kernels[kernel_index] {
            return Ok(kernel.solve(job));
        }
        if self.count_kernel_bytes::<V>()? > MAX_RETAINED_BYTES {
            self.kernels = [None, None];
        }
        let kernel = self.kernels[kernel_index].insert(match (problem.method, problem.is_centered()) {
            (Method::None | Method::Zow, _) => Box::new(ZowSolver::<V>::new(isa, problem, needs_labels)),
            (Method::P2dw | Method::Fose, _) => Box::new(StripSolver::<V>::new(isa, problem, needs_labels)),
            (Method::Tsdp, false) => Box::new(TreeSolver::<V, false, false>::new(isa, problem, needs_labels)),
            (Method::Tsdp, true) => Box::new(TreeSolver::<V, false, true>::new(isa, problem, needs_labels)),
            (Method::Ctsdp, false) => Box::new(TreeSolver::<V, true, false>::new(isa, problem, needs_labels)),
            (Method::Ctsdp, true) => Box::new(TreeSolver::<V, true, true>::new(isa, problem, needs_labels)),
            (Method::Trws, false) => Box::new(TrwsSolver::<V, false, false>::new(isa, problem)),
            (Method::Trws, true) => Box::new(TrwsSolver::<V, false, true>::new(isa, problem)),
            (Method::Ctrws, false) => Box::new(TrwsSolver::<V, true, false>::new(isa, problem)),
            (Method::Ctrws, true) => Box::new(TrwsSolver::<V, true, true>::new(isa, problem)),
        });
        Ok(kernel.solve(job))
    }

    fn count_kernel_bytes<V: Lanes>(&self) -> Result<usize> {
        let problem = &self.problem;
        let vector_count = match problem.method {
            Method::None | Method::Zow => zow::count_vectors::<V>(problem),
            Method::P2dw | Method::Fose => strips::count_vectors::<V>(problem, self.needs_labels),
            Method::Tsdp | Method::Ctsdp => tree::count_vectors::<V>(problem, self.needs_labels),
            Method::Trws | Method::Ctrws => trws::count_vectors::<V>(problem),
        };
        check_memory(problem.source, vector_count.saturating_mul(size_of::<V>()))
    }
}

/// Returns whether the computations that cannot detect overflow are safe in these lanes.
fn fits_in_lanes<V: Lanes>(problem: &Problem) -> bool {
    let has_capped_messages = problem.is_centered() || matches!(problem.method, Method::Trws | Method::Ctrws);
    // A belief is a local distance plus at most four messages.
    context::fits_in_lanes::<V>(problem)
        && (!has_capped_messages || 4 * trws::get_message_cap(problem) + problem.threshold < V::MAX)
}
