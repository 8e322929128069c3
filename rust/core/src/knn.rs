//! k-nearest-neighbor search with exact pruning (§4.3).
//!
//! The threads share each probe's current k-th best energy, and a pair is abandoned when its lower bound is strictly
//! above it. The result therefore depends neither on the order of the pairs nor on the number of threads.

use std::sync::{
    Mutex,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use ndarray::{Array2, ArrayView2};

use crate::{
    DescriptorStack, Error, Result, Runtime, WarpParams,
    error::{check_parameter, check_shape},
    methods::{Job, Solver},
    params::Problem,
    runtime::Workload,
};

/// A search for the references with the lowest warping energy.
///
/// ```
/// use facewarp_core::{DescriptorStack, KnnSearch, Method, Runtime, WarpParams, ndarray::{Array4, array, s}};
///
/// let images = Array4::from_shape_fn((5, 8, 8, 1), |(index, ..)| (index * index) as u8);
/// let views = &[DescriptorStack::new(images.view())?];
/// let params = WarpParams::new(Method::Ctsdp);
/// let search = KnnSearch { params, views, reverse: false, candidates: None, k: 2, prune: true };
/// let probes = DescriptorStack::new(images.slice(s![3..4, .., .., ..]))?;
/// assert_eq!(search.find_neighbors(&probes, &Runtime::default())?.indices, array![[3, 2]]);
/// # Ok::<(), facewarp_core::Error>(())
/// ```
pub struct KnnSearch<'a> {
    /// The energy to minimize.
    pub params: WarpParams,
    /// Stacks that each hold one view of every reference. A reference's energy is the minimum over its views.
    pub views: &'a [DescriptorStack<'a>],
    /// Whether the references are the sources and the probe is the target.
    pub reverse: bool,
    /// For each probe, the pairs to evaluate, as `view · reference_count + reference`. Pruning is most effective if
    /// the most likely come first. `None` is every pair.
    pub candidates: Option<ArrayView2<'a, usize>>,
    /// The number of neighbors for each probe.
    pub k: usize,
    /// Whether to abandon a pair once it cannot be among the neighbors. This never changes the result.
    pub prune: bool,
}

/// The nearest references of each probe, nearest first. Ties go to the lower index.
#[derive(Clone, Debug, PartialEq)]
pub struct Neighbors {
    /// Reference indices, of shape (probes, k).
    pub indices: Array2<usize>,
    /// Energies per source pixel, which are comparable between views of different sizes. The shape is (probes, k).
    pub energies: Array2<f64>,
}

impl KnnSearch<'_> {
    /// Finds the `k` nearest references of each probe.
    ///
    /// # Errors
    /// Those of [`compute_energies`](crate::compute_energies); [`Error::InvalidParameter`] if `k` is not from 1 to the
    /// number of references; [`Error::ShapeMismatch`] if the views differ in length or `candidates` lacks a row for each
    /// probe; [`Error::CandidateOutOfRange`]; and [`Error::TooFewCandidates`].
    pub fn find_neighbors(&self, probes: &DescriptorStack, runtime: &Runtime) -> Result<Neighbors> {
        let reference_count = self.views.first().map_or(0, DescriptorStack::len);
        let candidate_count = self.count_candidates(probes.len(), reference_count)?;
        // The targets of a batch share one source and one size.
        let max_batch_size = if self.reverse || self.views.len() > 1 { 1 } else { candidate_count };
        let build_problem = |view| {
            let (sources, targets) = self.order_pair(probes, view);
            let problem = Problem::new(&self.params, sources, targets)?;
            Ok(Solver::select_batch_size(problem, probes.len(), max_batch_size, runtime))
        };
        let problems: Vec<_> = self.views.iter().map(build_problem).collect::<Result<_>>()?;
        let batch_size = problems[0].batch_size;
        let instruction_set = runtime.instruction_set;
        let create_state =
            || Vec::from_iter(problems.iter().map(|&problem| Solver::new(problem, instruction_set, false)));
        let state_bytes = create_state().iter().map(Solver::count_bytes).sum::<Result<_>>()?;

        let results: Vec<_> = (0..probes.len()).map(|_| TopK::new(self.k)).collect();
        let job_count = probes.len() * candidate_count.div_ceil(batch_size);
        runtime.run_jobs(
            Workload { jobs: 0..job_count, job_count, create_state, state_bytes },
            |solvers, job, worker| {
                // Consecutive jobs have different probes, so that few pairs start before their probe has a bound.
                let (probe_index, first_rank) = (job % probes.len(), job / probes.len() * batch_size);
                let get_candidate = |rank| self.candidates.map_or(rank, |candidates| candidates[[probe_index, rank]]);
                let view = get_candidate(first_rank) / reference_count;
                let ranks = first_rank..candidate_count.min(first_rank + batch_size);
                let references = ranks.map(|rank| get_candidate(rank) % reference_count);
                let images = Vec::from_iter(references.clone().map(|reference| self.views[view].get_image(reference)));
                let probe = [probes.get_image(probe_index)];
                let (sources, targets) = self.order_pair(&probe[..], &images);
                let pixel_count = problems[view].source.pixel_count() as f64;
                let top_k = &results[probe_index];
                let exceeds_bound = &|energy: f64| self.prune && energy / pixel_count > top_k.get_bound();
                let solutions = solvers[view].solve(Job { exceeds_bound, ..Job::new(sources[0], targets, worker) })?;
                for (solution, reference) in solutions.iter().zip(references) {
                    top_k.insert(solution.energy / pixel_count, reference);
                }
                Ok(())
            },
        )?;
        let entries = Vec::from_iter(results.into_iter().map(|top_k| top_k.entries.into_inner().expect(NOT_POISONED)));
        if let Some(entries) = entries.iter().find(|entries| entries.len() < self.k) {
            return Err(Error::TooFewCandidates { k: self.k, actual: entries.len() });
        }
        Ok(Neighbors {
            indices: Array2::from_shape_fn((probes.len(), self.k), |(probe, rank)| entries[probe][rank].1),
            energies: Array2::from_shape_fn((probes.len(), self.k), |(probe, rank)| entries[probe][rank].0),
        })
    }

    /// Validates the search, and returns the number of pairs for each probe.
    fn count_candidates(&self, probe_count: usize, reference_count: usize) -> Result<usize> {
        self.views.iter().try_for_each(|view| check_shape("each view", &[view.len()], &[reference_count]))?;
        let is_valid = (1..=reference_count).contains(&self.k);
        check_parameter("k", self.k, is_valid, format_args!("from 1 to the number of references, {reference_count}"))?;
        let limit = reference_count * self.views.len();
        let Some(candidates) = self.candidates else { return Ok(limit) };
        check_shape("candidates", candidates.shape(), &[probe_count, candidates.ncols()])?;
        match candidates.iter().find(|&&candidate| candidate >= limit) {
            Some(&candidate) => Err(Error::CandidateOutOfRange { candidate, limit }),
            None => Ok(candidates.ncols()),
        }
    }

    /// Returns (source, target).
    fn order_pair<T>(&self, probe: T, reference: T) -> (T, T) {
        if self.reverse { (reference, probe) } else { (probe, reference) }
    }
}

const NOT_POISONED: &str = "no code panics while it holds the lock";

/// The k best references of one probe so far.
struct TopK {
    k: usize,
    /// Sorted (energy, reference) pairs.
    entries: Mutex<Vec<(f64, usize)>>,
    /// The bits of the k-th energy.
    bound: AtomicU64,
}

impl TopK {
    fn new(k: usize) -> Self {
        Self { k, entries: Mutex::default(), bound: AtomicU64::new(f64::INFINITY.to_bits()) }
    }

    fn get_bound(&self) -> f64 {
        f64::from_bits(self.bound.load(Relaxed))
    }

    fn insert(&self, energy: f64, reference: usize) {
        if energy > self.get_bound() {
            return;
        }
        let mut entries = self.entries.lock().expect(NOT_POISONED);
        let previous = entries.iter().position(|entry| entry.1 == reference).map(|index| entries.remove(index).0);
        let entry = (previous.map_or(energy, |previous| previous.min(energy)), reference);
        let index = entries.partition_point(|other| *other < entry);
        entries.insert(index, entry);
        entries.truncate(self.k);
        if let Some(last) = entries.get(self.k - 1) {
            self.bound.store(last.0.to_bits(), Relaxed);
        }
    }
}
