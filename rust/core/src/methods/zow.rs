//! Zero-order warping (equation 4), and no warping, which is its special case of a warp range of 0.
//!
//! ```text
//! E = Σ_ij  min over w within Δ of ij on each axis of  d(ij, w) + λ·|w - ij|₁
//! ```
//!
//! A pixel has too few labels here to fill vectors. The planes therefore cover the *source*, one for each offset
//! (du, dv) = (u - i, v - j), and the result is their elementwise minimum.

use std::ops::Range;

use super::{Job, Outcome, Solution, Solve, check_unsaturated, to_energy};
use crate::{
    context::{Divisor, HorizontalSum, MAX_CONTEXT},
    interleaved::{BlockStart, InterleavedTarget},
    lanes::Lanes,
    params::{Axis, Problem},
    plane::{Label, Layout, Planes},
    sad::{PackedImages, accumulate_distances, compute_block_distances, for_word_groups},
    smoothness::compute_l1_distance,
};

/// Returns the memory that a solver needs, in vectors.
pub(super) fn count_vectors<V: Lanes>(problem: &Problem) -> usize {
    let area_ratio = problem.target.pixel_count().div_ceil(problem.source.pixel_count());
    let plane_count = 2 * get_offset_range(problem.y_axis()).len() + 4 * problem.word_count * (3 + area_ratio) + 24;
    plane_count.saturating_mul(Layout::new::<V>(problem.source, 1).vector_count())
}

pub(super) struct ZowSolver<V: Lanes> {
    isa: V::Isa,
    problem: Problem,
    layout: Layout,
    source: PackedImages<V, true>,
    target: InterleavedTarget,
    column_offsets: Vec<ColumnOffset<V>>,
    row_offsets: Vec<RowOffset<V>>,
    /// For each target row, the source rows that are compared with it.
    source_rows: Vec<Range<usize>>,
    /// For one du, the pixel distances of each dv. Each chunk is padded with zero rows above and below.
    distances: Planes<V>,
    /// For one offset, the context's vertical sums.
    vertical_sums: Vec<V>,
    row_divisors: [Divisor<V>; MAX_CONTEXT + 1],
    means: Vec<V>,
    min_costs: Vec<V>,
    /// Each pixel's best candidate, if labels are needed.
    best_candidates: Option<Vec<Candidate>>,
}

/// The order of the fields breaks ties towards the smaller displacement.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    cost: u64,
    displacement: u64,
    label: Label,
}

/// A horizontal offset, with each chunk's block start, penalties and context.
struct ColumnOffset<V> {
    du: isize,
    starts: Vec<BlockStart>,
    chunks: Vec<(V, Option<Box<HorizontalSum<V>>>)>,
}

/// A vertical offset, with the source rows that may take it, and their penalties and context heights.
struct RowOffset<V> {
    dv: isize,
    rows: Range<usize>,
    penalties: Vec<V>,
    row_counts: Vec<u8>,
}

/// Returns the range of the offsets that any position on an axis may take.
fn get_offset_range(axis: Axis) -> Range<isize> {
    (0..axis.source_length)
        .map(|position| (axis.get_window(position), position.cast_signed()))
        .map(|(window, position)| window.start.cast_signed() - position..window.end.cast_signed() - position)
        .reduce(|union, range| union.start.min(range.start)..union.end.max(range.end))
        .unwrap_or_default()
}

/// Returns the distance of `position + offset` from the identity position, if it is within the warp range.
fn get_displacement(axis: Axis, position: usize, offset: isize) -> Option<u64> {
    let label = position.checked_add_signed(offset)?;
    let is_allowed = position < axis.source_length && axis.get_window(position).contains(&label);
    is_allowed.then(|| label.abs_diff(axis.get_identity(position)) as u64)
}

/// Returns the smallest range that contains the ascending `positions`.
fn get_bounding_range(mut positions: impl DoubleEndedIterator<Item = usize>) -> Range<usize> {
    positions.next().map_or(0..0, |first| first..positions.next_back().unwrap_or(first) + 1)
}

impl<V: Lanes> ZowSolver<V> {
    pub fn new(isa: V::Isa, problem: Problem, needs_labels: bool) -> Self {
        let (layout, radius) = (Layout::new::<V>(problem.source, 1), problem.context_radius);
        let (x_axis, y_axis) = (problem.x_axis(), problem.y_axis());
        let target = InterleavedTarget::new::<V>(layout, &problem, get_offset_range(x_axis));
        let get_penalty = |axis, position, offset| {
            get_displacement(axis, position, offset).map_or(V::MAX, |displacement| displacement * problem.penalty)
        };
        let build_column_offset = |du: isize| {
            let is_inside = |i, step| x_axis.contains_pair(i + step, i + step + du);
            let build_chunk = |chunk| {
                let build_sum = || Box::new(HorizontalSum::new(isa, layout, chunk, radius, |step| step, is_inside));
                (layout.build_vector(isa, chunk, |i| get_penalty(x_axis, i, du)), (radius > 0).then(build_sum))
            };
            let starts = (du..).take(layout.chunk_count).map(|u| target.get_block_start::<V>(u)).collect();
            ColumnOffset { du, starts, chunks: (0..layout.chunk_count).map(build_chunk).collect() }
        };
        let build_row_offset = |dv: isize| {
            let rows =
                get_bounding_range((0..y_axis.source_length).filter(|&j| get_displacement(y_axis, j, dv).is_some()));
            let penalties = rows.clone().map(|j| V::splat(isa, get_penalty(y_axis, j, dv))).collect();
            let count_rows = |j: usize| y_axis.count_context_pairs(j.cast_signed(), j.cast_signed() + dv) as u8;
            RowOffset { dv, penalties, row_counts: rows.clone().map(count_rows).collect(), rows }
        };
        let row_offsets: Vec<_> = get_offset_range(y_axis).map(build_row_offset).collect();
        let find_source_rows = |v: usize| {
            get_bounding_range(row_offsets.iter().rev().filter_map(|RowOffset { dv, rows, .. }| {
                let j = v.checked_add_signed(-dv)?;
                (j < y_axis.source_length && j + radius >= rows.start && j < rows.end + radius).then_some(j)
            }))
        };
        let zero = V::splat(isa, 0);
        Self {
            isa,
            problem,
            layout,
            source: PackedImages::new(isa, layout, problem.word_count),
            column_offsets: get_offset_range(x_axis).map(build_column_offset).collect(),
            target,
            source_rows: (0..y_axis.target_length).map(find_source_rows).collect(),
            distances: Planes::new(isa, row_offsets.len(), layout.chunk_count * (layout.height + 2 * radius)),
            row_offsets,
            vertical_sums: vec![zero; layout.vector_count()],
            row_divisors: Divisor::build_row_divisors(isa),
            means: vec![zero; layout.height],
            min_costs: vec![zero; layout.vector_count()],
            best_candidates: needs_labels.then(Vec::new),
        }
    }

    /// Computes the pixel distances at one horizontal offset and every vertical one.
    #[inline(never)]
    fn compute_distances(&mut self, offset_index: usize) {
        vectorized!(self.isa, {
            let Layout { height, chunk_count, .. } = self.layout;
            let (radius, first_dv) = (self.problem.context_radius, self.row_offsets[0].dv);
            let threshold = V::splat(self.isa, self.problem.threshold);
            let output = self.distances.skip_mut(0);
            for chunk in 0..chunk_count {
                let chunk_start = chunk * (height + 2 * radius) + radius;
                let block_start = &self.column_offsets[offset_index].starts[chunk];
                for_word_groups!(self.problem.word_count, |first_word, W, ACCUMULATE| {
                    for (v, source_rows) in self.source_rows.iter().enumerate() {
                        let target = self.target.load_block::<V, W>(self.isa, block_start, v, first_word);
                        for j in source_rows.clone() {
                            let source = self.source.load_block(chunk, j, first_word);
                            let sum = compute_block_distances::<V, W, true>(&target, &source);
                            let plane = (v.cast_signed() - j.cast_signed() - first_dv).cast_unsigned();
                            let cost = &mut output.vectors[plane * output.stride + chunk_start + j];
                            *cost = accumulate_distances::<V, ACCUMULATE>(sum, *cost, threshold);
                        }
                    }
                });
            }
        })
    }

    /// Updates each pixel's minimum cost with the distances that `compute_distances` has just written.
    #[inline(never)]
    fn update_minima(&mut self, offset_index: usize) {
        vectorized!(self.isa, {
            let (layout, radius) = (self.layout, self.problem.context_radius);
            let column_offset = &self.column_offsets[offset_index];
            for (index, row_offset) in self.row_offsets.iter().enumerate() {
                let (distances, rows) = (self.distances.get(index), &row_offset.rows);
                let get_chunk = |chunk: usize| &distances[chunk * (layout.height + 2 * radius) + rows.start..];
                if radius > 0 {
                    for chunk in 0..layout.chunk_count {
                        let sums = &mut self.vertical_sums[layout.get_range(chunk, rows)];
                        match radius {
                            1 => sum_windows::<V, 3>(get_chunk(chunk), sums),
                            _ => sum_windows::<V, 5>(get_chunk(chunk), sums),
                        }
                    }
                }
                for (chunk, &(column_penalty, ref horizontal_sum)) in column_offset.chunks.iter().enumerate() {
                    let mut costs = get_chunk(chunk);
                    if let Some(horizontal_sum) = horizontal_sum {
                        let (means, row_counts) = (&mut self.means[..rows.len()], &row_offset.row_counts[..rows.len()]);
                        let (sums, even_mask) = (&self.vertical_sums[..], V::splat(self.isa, V::MAX - 1));
                        let store = inlined!(|row: usize, sum: V| {
                            let row_divisor = &self.row_divisors[usize::from(row_counts[row])];
                            means[row] = horizontal_sum.compute_mean(sum, row_divisor, even_mask);
                        });
                        match radius {
                            1 => horizontal_sum.sum_rows::<3>(|_| sums, rows.clone(), store),
                            _ => horizontal_sum.sum_rows::<5>(|_| sums, rows.clone(), store),
                        }
                        costs = means;
                    }
                    let minima = &mut self.min_costs[layout.get_range(chunk, rows)];
                    for ((minimum, &cost), &row_penalty) in minima.iter_mut().zip(costs).zip(&row_offset.penalties) {
                        *minimum = minimum.min(cost.saturating_add(column_penalty).saturating_add(row_penalty));
                    }
                    if let Some(candidates) = &mut self.best_candidates {
                        update_candidates(candidates, &self.problem, chunk, column_offset.du, row_offset, costs);
                    }
                }
            }
        })
    }

    fn sum_min_costs(&self) -> Outcome<u64> {
        let Layout { width, height, chunk_count, .. } = self.layout;
        let (mut total, mut bit_union) = (0, 0);
        for chunk in 0..chunk_count {
            let minima = &self.min_costs[self.layout.get_range(chunk, &(0..height))];
            for costs in V::as_elements(minima).chunks_exact(V::LANES) {
                for &cost in &costs[..(width + chunk_count - 1 - chunk) / chunk_count] {
                    total += cost.into();
                    bit_union |= cost.into();
                }
            }
        }
        check_unsaturated(bit_union).map(|_| total)
    }
}

/// Sets each of `sums` to the sum of the `SIDE` distances that start at its index.
#[inline(always)]
fn sum_windows<V: Lanes, const SIDE: usize>(distances: &[V], sums: &mut [V]) {
    for (sum, window) in sums.iter_mut().zip(distances.array_windows::<SIDE>()) {
        let mut total = window[0];
        for &distance in &window[1..] {
            total = total.wrapping_add(distance);
        }
        *sum = total;
    }
}

/// Updates the best candidates of the pixels in one chunk with their `costs` at one offset.
#[inline(never)]
fn update_candidates<V: Lanes>(
    candidates: &mut [Candidate],
    problem: &Problem,
    chunk: usize,
    du: isize,
    row_offset: &RowOffset<V>,
    costs: &[V],
) {
    let Layout { width, chunk_count, .. } = Layout::new::<V>(problem.source, 1);
    let columns = (chunk..width).step_by(chunk_count).enumerate();
    for (lane, i) in columns.filter(|&(_, i)| get_displacement(problem.x_axis(), i, du).is_some()) {
        for (j, costs) in row_offset.rows.clone().zip(costs) {
            let label = (i.wrapping_add_signed(du), j.wrapping_add_signed(row_offset.dv));
            let displacement = compute_l1_distance(label, problem.get_center_label(i, j));
            let best = &mut candidates[j * width + i];
            *best = Candidate { cost: costs.get_lane(lane) + displacement * problem.penalty, displacement, label }
                .min(*best);
        }
    }
}

impl<V: Lanes> Solve for ZowSolver<V> {
    fn solve(&mut self, job: Job) -> Outcome<Vec<Solution>> {
        self.source.load_images(&[job.source]);
        self.target.load_images(job.targets, self.problem.target.height);
        self.min_costs.fill(V::splat_max(self.isa));
        if let Some(candidates) = &mut self.best_candidates {
            *candidates =
                vec![Candidate { cost: u64::MAX, displacement: 0, label: (0, 0) }; self.problem.source.pixel_count()];
        }
        for offset_index in 0..self.column_offsets.len() {
            job.check_progress(0.0)?;
            self.compute_distances(offset_index);
            self.update_minima(offset_index);
        }
        let labels = self.best_candidates.iter().flatten().map(|candidate| candidate.label).collect();
        Ok(vec![Solution { energy: to_energy(self.sum_min_costs()?), labels, ..Solution::default() }])
    }
}
