//! Tree-serial dynamic programming: TSDP-Δ, and with the constraints CTSDP (equations 7 and 8).
//!
//! Each source column i is the stem of a tree whose branches are all the rows. With labels w and w' in the band:
//!
//! ```text
//! left branch    L_ij(w) = min over w' of  d((i-1, j), w') + L_i-1,j(w') + T_h(w', w)
//! right branch   R_ij(w) = min over w' of  d((i+1, j), w') + R_i+1,j(w') + T_h(w, w')
//! stem           S_ij(w) = d(ij, w) + L_ij(w) + R_ij(w) + min over w' of  S_i,j-1(w') + T_v(w', w)
//! energy         E       = the mean over i of  min over w of S_iJ(w)
//! ```
//!
//! The source rows are swept in alternating directions. Each sweep finishes one row and starts the next, so the planes
//! that it needs first are those that the previous sweep left in the cache.

use std::ops::Range;

use super::{Job, Outcome, Solution, Solve, check_unsaturated, to_energy};
use crate::{
    band::Band,
    centered::Centers,
    distance::{LocalDistances, TILE_WIDTH, Tile},
    image::Size,
    lanes::Lanes,
    message::build_sink,
    params::Problem,
    plane::{Label, Planes},
    smoothness::{ChainNode, Smoothness},
};

/// Estimates the time per source pixel, in units of one vector, to select a batch size.
pub(super) fn estimate_time<V: Lanes>(problem: &Problem) -> usize {
    const PIXEL_OVERHEAD: usize = 6;
    /// The size of the planes that are assumed to stay in the L2 cache.
    const L2_BYTES: usize = 256 << 10;
    let layout = Band::select_layout::<V>(problem);
    let time = layout.chunk_count * layout.height;
    let exceeds_cache =
        problem.batch_size > 1 && 3 * problem.source.width * layout.vector_count() * size_of::<V>() > L2_BYTES;
    PIXEL_OVERHEAD + if exceeds_cache { time + time / 4 } else { time }
}

/// Returns the memory that a solver needs, in vectors.
pub(super) fn count_vectors<V: Lanes>(problem: &Problem, needs_labels: bool) -> usize {
    let layout = Band::select_layout::<V>(problem);
    let plane_count = problem.source.width + 4 + count_stem_planes(problem, needs_labels);
    LocalDistances::<V>::count_vectors(problem, layout) + plane_count * layout.vector_count()
}

fn count_stem_planes(problem: &Problem, needs_labels: bool) -> usize {
    problem.source.width * if needs_labels { problem.source.height.max(2) } else { 2 }
}

/// Iterates over `range` forwards if `direction` is positive, and backwards otherwise.
fn iterate_in_direction(range: Range<usize>, direction: isize) -> impl Iterator<Item = usize> {
    range.clone().map(move |index| if direction > 0 { index } else { range.start + range.end - 1 - index })
}

/// The normalization of one branch in a centered band. Each message has its sender's minimum subtracted.
#[derive(Clone, Copy)]
struct BranchOffset<V> {
    /// The minimum of the latest plane, in every lane.
    minimum: V,
    /// The sum of the minima that have been subtracted in this row.
    sum: u64,
}

pub(super) struct TreeSolver<V: Lanes, const CONSTRAINED: bool, const CENTERED: bool> {
    isa: V::Isa,
    problem: Problem,
    band: Band,
    distances: LocalDistances<V>,
    smoothness: Smoothness<V, CONSTRAINED, CENTERED>,
    forbidden: V,
    row_distances: Planes<V>,
    /// The costs of the second branch, at two adjacent columns.
    branch: Planes<V>,
    /// The stems' planes: one for every pixel if labels are needed, and otherwise for two alternating rows.
    stems: Planes<V>,
    /// Each stem's minimum, in the lanes of each target. It is subtracted in the next row, to avoid saturation.
    stem_minima: Vec<V>,
    /// For the first and the second branch.
    branch_offsets: [BranchOffset<V>; 2],
    /// For each target and stem, the sum of all that has been subtracted.
    totals: Vec<u64>,
    /// Every pixel's stem minimum, if labels are needed.
    minimum_history: Option<Vec<u32>>,
}

impl<V: Lanes, const CONSTRAINED: bool, const CENTERED: bool> TreeSolver<V, CONSTRAINED, CENTERED> {
    pub fn new(isa: V::Isa, problem: Problem, needs_labels: bool) -> Self {
        let band = Band::new::<V>(&problem);
        let allocate_planes = |count| Planes::new(isa, count, band.layout.vector_count());
        Self {
            isa,
            problem,
            distances: LocalDistances::new(isa, problem, &band),
            smoothness: Smoothness::new(isa, problem, &band),
            forbidden: V::splat_max(isa),
            row_distances: allocate_planes(problem.source.width),
            branch: allocate_planes(2),
            stems: allocate_planes(count_stem_planes(&problem, needs_labels)),
            stem_minima: vec![V::splat(isa, 0); problem.source.width],
            branch_offsets: [BranchOffset { minimum: V::splat(isa, 0), sum: 0 }; 2],
            totals: Vec::new(),
            minimum_history: needs_labels.then(Vec::new),
            band,
        }
    }

    /// Computes the doubled energy of each target's trees. `check_bounds` receives lower bounds on them after each row.
    pub fn optimize_trees(&mut self, job: Job, check_bounds: impl Fn(&[u64]) -> Outcome<()>) -> Outcome<()> {
        let Size { width, height } = self.problem.source;
        self.distances.load_targets(&job);
        self.totals.clear();
        self.totals.resize(job.targets.len() * width, 0);
        self.minimum_history.iter_mut().for_each(Vec::clear);
        self.sweep(&job, 0);
        for j in 0..height {
            self.sweep(&job, j + 1);
            let mut bit_union = 0;
            for (target, totals) in self.totals.chunks_exact_mut(width).enumerate() {
                for (total, minima) in totals.iter_mut().zip(&self.stem_minima) {
                    *total += minima.get_lane(target);
                    bit_union |= minima.get_lane(target);
                }
            }
            if let Some(history) = &mut self.minimum_history {
                history.extend(self.stem_minima.iter().map(|minima| minima.get_lane(0) as u32));
            }
            check_unsaturated(bit_union)?;
            check_bounds(&self.totals)?;
        }
        Ok(())
    }

    /// Finishes row `j - 1` and starts row `j`.
    fn sweep(&mut self, job: &Job, j: usize) {
        let Size { width, height } = self.problem.source;
        let direction = if j.is_multiple_of(2) { 1 } else { -1 };
        for tile in iterate_in_direction(0..width.div_ceil(TILE_WIDTH), direction) {
            let columns = tile * TILE_WIDTH..width.min((tile + 1) * TILE_WIDTH);
            if j > 0 {
                self.finish_row(job.centers, j - 1, columns.clone(), direction);
            }
            if j < height {
                let tile = Tile { j, columns: columns.clone(), plane_rows: self.band.rows[j].allowed.clone() };
                self.distances.fill_tile(job, tile, &mut self.row_distances, 0);
                self.start_row(job.centers, j, columns, direction);
            }
        }
    }

    /// Returns the column that precedes `i` in `direction`.
    #[inline(always)]
    fn get_previous_column(&self, i: usize, direction: isize) -> Option<usize> {
        Some(i.wrapping_add_signed(-direction)).filter(|&previous| previous < self.stem_minima.len())
    }

    /// Returns the index in `stems` of the first pixel of row `j`.
    #[inline(always)]
    fn get_stem_row(&self, j: usize) -> usize {
        self.problem.source.width * if self.minimum_history.is_some() { j } else { j % 2 }
    }

    /// Writes each pixel's local distances plus its first branch to its stem plane.
    #[inline(never)]
    fn start_row(&mut self, centers: Centers, j: usize, columns: Range<usize>, direction: isize) {
        vectorized!(self.isa, {
            let (rows, stem_row) = (&self.band.rows[j].allowed.clone(), self.get_stem_row(j));
            let cap = V::splat(self.isa, self.smoothness.max_cost);
            let mut offset = self.branch_offsets[0];
            for i in iterate_in_direction(columns, direction) {
                let distances = self.row_distances.get(i);
                let Some(previous) = self.get_previous_column(i, direction) else {
                    self.stems.get_mut(stem_row + i).copy_from_slice(distances);
                    if const { CENTERED } {
                        offset = BranchOffset::start(&self.band, distances, rows);
                    }
                    continue;
                };
                let [sender, stem] = self.stems.get_pair_mut([stem_row + previous, stem_row + i]);
                let mut edge = self.band.get_horizontal_edge(previous, i, rows);
                if const { CENTERED } {
                    edge.shift = centers.add_difference((0, 0), (previous, j), (i, j));
                }
                let mut minima = self.forbidden;
                let add_message = inlined!(|message: V, [distance]: [V; 1], [cost]: [&mut V; 1]| {
                    *cost = offset.normalize::<CENTERED>(message, cap).saturating_add(distance);
                    minima = minima.min(*cost);
                });
                self.smoothness.send_message(&self.band, sender, &edge, build_sink([distances], [stem], add_message));
                if const { CENTERED } {
                    self.totals[i] += offset.advance(minima);
                }
            }
            self.branch_offsets[0] = offset;
        })
    }

    /// Adds the second branch, and then the message from the stem above, to each pixel's stem plane.
    #[inline(never)]
    fn finish_row(&mut self, centers: Centers, j: usize, columns: Range<usize>, direction: isize) {
        vectorized!(self.isa, {
            let mut vertical_edge = self.band.get_vertical_edge(j.saturating_sub(1), j);
            let (layout, rows) = (self.band.layout, &vertical_edge.receiver_rows.clone());
            let (stem_row, upper_stem_row) = (self.get_stem_row(j), self.get_stem_row(j.abs_diff(1)));
            let cap = V::splat(self.isa, self.smoothness.max_cost);
            let mut offset = self.branch_offsets[1];
            for i in iterate_in_direction(columns, direction) {
                let previous = self.get_previous_column(i, direction);
                let distances = self.row_distances.get(i);
                let [stem, upper_stem] = self.stems.get_pair_mut([stem_row + i, upper_stem_row + i]);
                let [sender, branch] = self.branch.get_pair_mut([1 - i % 2, i % 2]);
                if let Some(previous) = previous {
                    let mut edge = self.band.get_horizontal_edge(previous, i, rows);
                    if const { CENTERED } {
                        edge.shift = centers.add_difference((0, 0), (previous, j), (i, j));
                    }
                    let mut minima = self.forbidden;
                    let add_message = inlined!(|message: V, [distance]: [V; 1], [branch, stem]: [&mut V; 2]| {
                        let message = offset.normalize::<CENTERED>(message, cap);
                        *branch = distance.saturating_add(message);
                        minima = minima.min(*branch);
                        *stem = stem.saturating_add(message);
                    });
                    let sink = build_sink([distances], [branch, stem], add_message);
                    self.smoothness.send_message(&self.band, sender, &edge, sink);
                    if const { CENTERED } {
                        self.totals[i] += offset.advance(minima);
                    }
                } else {
                    branch.copy_from_slice(distances);
                    if const { CENTERED } {
                        offset = BranchOffset::start(&self.band, distances, rows);
                    }
                }
                let mut minima = self.forbidden;
                if j == 0 {
                    minima = layout.find_lane_minima(stem, rows);
                } else {
                    if const { CENTERED } {
                        vertical_edge.shift = centers.add_difference((0, 0), (i, j - 1), (i, j));
                    }
                    let upper_minimum = self.stem_minima[i];
                    let add_message = inlined!(|message: V, []: [V; 0], [stem]: [&mut V; 1]| {
                        let message = message.wrapping_sub(upper_minimum);
                        *stem = stem.saturating_add(if const { CENTERED } { message.min(cap) } else { message });
                        minima = minima.min(*stem);
                    });
                    let sink = build_sink([], [stem], add_message);
                    self.smoothness.send_message(&self.band, upper_stem, &vertical_edge, sink);
                }
                self.stem_minima[i] = minima.reduce_min_per_target(layout.batch_size);
            }
            self.branch_offsets[1] = offset;
        })
    }

    /// Returns the labels in row-major order. Each column has the labels of its own tree's stem.
    fn backtrack(&self, centers: Centers, minimum_history: &[u32]) -> Vec<Label> {
        let Size { width, height } = self.problem.source;
        let mut labels = vec![(0, 0); width * height];
        for j in (0..height).rev() {
            for i in 0..width {
                let index = j * width + i;
                let node = ChainNode {
                    pixel: (i, j),
                    plane: self.stems.get(index),
                    labels: self.band.get_labels((i, j)),
                    min_cost: minimum_history[index].into(),
                };
                labels[index] = match labels.get(index + width) {
                    None => self.smoothness.select_last_label(&self.band, &node),
                    Some(&next) => {
                        let step = if CENTERED { centers.add_difference((0, 1), (i, j), (i, j + 1)) } else { (0, 1) };
                        self.smoothness.select_previous_label(&self.band, &node, next, step)
                    }
                };
            }
        }
        labels
    }
}

impl<V: Lanes> BranchOffset<V> {
    #[inline(always)]
    fn start(band: &Band, plane: &[V], rows: &Range<usize>) -> Self {
        Self { minimum: band.layout.find_lane_minima(plane, rows).reduce_min_per_target(1), sum: 0 }
    }

    #[inline(always)]
    fn normalize<const CENTERED: bool>(&self, message: V, cap: V) -> V {
        if const { CENTERED } { message.wrapping_sub(self.minimum).min(cap) } else { message }
    }

    /// Moves on to the plane with `lane_minima`, and returns the total that has been subtracted from it.
    #[inline(always)]
    fn advance(&mut self, lane_minima: V) -> u64 {
        self.sum += self.minimum.get_lane(0);
        self.minimum = lane_minima.reduce_min_per_target(1);
        self.sum
    }
}

impl<V: Lanes, const CONSTRAINED: bool, const CENTERED: bool> Solve for TreeSolver<V, CONSTRAINED, CENTERED> {
    fn solve(&mut self, job: Job) -> Outcome<Vec<Solution>> {
        let width = self.problem.source.width;
        let compute_mean = |trees: &[u64]| to_energy(trees.iter().sum()) / width as f64;
        self.optimize_trees(job, |totals| {
            job.check_progress(totals.chunks_exact(width).map(compute_mean).fold(f64::INFINITY, f64::min))
        })?;
        let build_solution = |trees| Solution {
            energy: compute_mean(trees),
            labels: self.minimum_history.as_ref().map_or_default(|history| self.backtrack(job.centers, history)),
            ..Solution::default()
        };
        Ok(self.totals.chunks_exact(width).map(build_solution).collect())
    }
}
