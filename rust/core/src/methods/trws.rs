//! Sequential tree-reweighted message passing: TRW-S, and with the constraints CTRW-S (§3.6 and 3.7).
//!
//! The grid is decomposed into its rows and columns, which are chains. A pass visits the pixels p in raster order, or
//! in the reverse order, and sends a message to the next pixel q of both chains (equation 9):
//!
//! ```text
//! belief    Φ_p(w)    = d(p, w) + Σ over p's neighbors n of  M_n→p(w)
//! message   M_p→q(w') = min over w of  ½·Φ_p(w) - M_q→p(w) + T(w, w'),  minus a constant
//! ```
//!
//! The constants of a pass sum to a lower bound on the energy. One chain takes half of a belief rounded down and the
//! other the half rounded up, so rounding loses nothing: the bound is exact and never decreases.
//!
//! Messages are truncated at a cap, so that they fit in few bits. Without the constraints they never reach it. With
//! them, the bound may violate a constraint at that cost, so it remains a lower bound; labelings never violate one.
//! In a centered band, the cap is the discontinuity penalty, which is part of the energy.

use std::ops::Range;

use super::{
    Job, Outcome, Solution, Solve, StopReason, to_energy,
    tree::{self, TreeSolver},
};
use crate::{
    Method,
    band::{Band, Pixel, Step},
    centered::Centers,
    distance::LocalDistances,
    isa::prefetch,
    lanes::Lanes,
    message::build_sink,
    params::Problem,
    plane::{Label, Planes},
    smoothness::{Smoothness, compute_deformation, compute_l1_distance, find_best_label},
};

/// The bound has converged when an iteration raises it by at most one part in this many.
const INVERSE_TOLERANCE: i64 = 100_000;

/// The distance, in pixels, at which decoding prefetches costs.
const PREFETCH_DISTANCE: usize = 4;

pub(super) fn get_message_cap(problem: &Problem) -> u64 {
    match (problem.discontinuity_penalty, problem.method) {
        (Some(discontinuity_penalty), _) => discontinuity_penalty,
        (None, Method::Ctrws) => 16 * (problem.threshold + 2 * problem.penalty),
        _ => problem.penalty * (problem.target.width + problem.target.height) as u64,
    }
}

/// Returns the memory that a solver needs, in vectors.
pub(super) fn count_vectors<V: Lanes>(problem: &Problem) -> usize {
    let layout = Band::select_layout::<V>(problem);
    let planes = 3 * problem.source.pixel_count() * layout.vector_count();
    let column_penalties = (layout.width + 2) * layout.chunk_count;
    LocalDistances::<V>::count_vectors(problem, layout)
        + planes
        + column_penalties
        + tree::count_vectors::<V>(problem, false)
}

/// A neighbor that has been decoded: its label, and the rigid step from it to the current pixel.
#[derive(Clone, Copy)]
struct FixedNeighbor {
    label: Label,
    step: Step,
}

pub(super) struct TrwsSolver<V: Lanes, const CONSTRAINED: bool, const CENTERED: bool> {
    isa: V::Isa,
    problem: Problem,
    band: Band,
    distances: LocalDistances<V>,
    smoothness: Smoothness<V, CONSTRAINED, CENTERED>,
    /// For each rigid index from -1 to the plane's width, and each chunk: the horizontal part of T.
    column_penalties: Vec<V>,
    /// The local distances of every pixel.
    pixel_distances: Planes<V>,
    /// For every pixel, the latest messages on its right and lower edges. The last plane is zero.
    messages: Planes<V>,
    /// The half beliefs that a pixel passes along its row and its column.
    half_beliefs: Planes<V>,
    /// Each tree is a relaxation of the constrained grid, so the largest tree energy is a cheap bound for pruning.
    trees: Option<Box<TreeSolver<V, true, false>>>,
}

impl<V: Lanes, const CONSTRAINED: bool, const CENTERED: bool> TrwsSolver<V, CONSTRAINED, CENTERED> {
    pub fn new(isa: V::Isa, problem: Problem) -> Self {
        let band = Band::new::<V>(&problem);
        let layout = band.layout;
        let allocate_planes = |count| Planes::new(isa, count, layout.vector_count());
        let rigid_indices = 0..if CONSTRAINED && !CENTERED { 0 } else { layout.width + 2 };
        let build_penalties = |rigid: usize, chunk| {
            layout.build_vector(isa, chunk, |u| match (u + 1).abs_diff(rigid) as u64 {
                2.. if CONSTRAINED => V::MAX,
                deformation => problem.penalty * deformation,
            })
        };
        Self {
            isa,
            problem,
            distances: LocalDistances::new(isa, problem, &band),
            smoothness: Smoothness::new(isa, problem, &band),
            column_penalties: rigid_indices
                .flat_map(|rigid| (0..layout.chunk_count).map(move |chunk| build_penalties(rigid, chunk)))
                .collect(),
            pixel_distances: allocate_planes(problem.source.pixel_count()),
            messages: allocate_planes(2 * problem.source.pixel_count() + 1),
            half_beliefs: allocate_planes(2),
            trees: None,
            band,
        }
    }

    /// Returns a pixel's position in raster order.
    #[inline(always)]
    fn get_index(&self, (i, j): Pixel) -> usize {
        j * self.problem.source.width + i
    }

    /// Returns a pixel's horizontal and vertical neighbor in `direction`.
    #[inline(always)]
    fn get_neighbors(&self, (i, j): Pixel, direction: isize) -> [Option<Pixel>; 2] {
        let (size, next) = (self.problem.source, (i.wrapping_add_signed(direction), j.wrapping_add_signed(direction)));
        [(next.0 < size.width).then_some((next.0, j)), (next.1 < size.height).then_some((i, next.1))]
    }

    /// Returns the indices of the messages between a pixel and those neighbors, or of the zero plane at a border.
    #[inline(always)]
    fn get_message_indices(&self, pixel: Pixel, direction: isize) -> [usize; 2] {
        let (neighbors, zero_plane) = (self.get_neighbors(pixel, direction), 2 * self.problem.source.pixel_count());
        let get_plane =
            |axis: usize| neighbors[axis].map_or(zero_plane, |other| 2 * self.get_index(other.min(pixel)) + axis);
        [get_plane(0), get_plane(1)]
    }

    /// Sends the messages of row `j` in `direction`, and returns the row's contribution to the bound.
    /// In the first pass, the messages from the opposite direction are taken as zero.
    #[inline(never)]
    fn pass_messages(&mut self, centers: Centers, j: usize, direction: isize, is_first_pass: bool) -> i64 {
        vectorized!(self.isa, {
            let (isa, width, cap) = (self.isa, self.problem.source.width, get_message_cap(&self.problem));
            let caps = V::splat(isa, cap);
            let mut bound = 0;
            for i in (0..width).map(|i| if direction > 0 { i } else { width - 1 - i }) {
                let neighbors = self.get_neighbors((i, j), direction);
                let outgoing = self.get_message_indices((i, j), direction);
                let from_ahead = if is_first_pass { [2 * self.problem.source.pixel_count(); 2] } else { outgoing };
                // The planes do not fit in the cache, so the next pixel's are prefetched during this pixel's work.
                let next = neighbors[0].unwrap_or((i, j));
                let get_address = |direction, axis: usize| {
                    self.messages.get(self.get_message_indices(next, direction)[axis]).as_ptr()
                };
                let next_outgoing = [get_address(direction, 0), get_address(direction, 1)];
                // In the first pass this row's distances are cached, and the next row's are about to be written.
                let uncached = if is_first_pass { neighbors[1].unwrap_or(next) } else { next };
                let next_inputs =
                    [self.pixel_distances.get(self.get_index(uncached)).as_ptr(), get_address(-direction, 1)];
                let minima =
                    self.split_belief((i, j), self.get_message_indices((i, j), -direction), from_ahead, next_inputs);
                bound += (minima[0] + minima[1]).cast_signed() - 2 * cap.cast_signed();
                for axis in 0..2 {
                    let Some(neighbor) = neighbors[axis] else { continue };
                    let mut edge = match axis {
                        0 => self.band.get_horizontal_edge(i, neighbor.0, &self.band.rows[j].allowed),
                        _ => self.band.get_vertical_edge(j, neighbor.1),
                    };
                    if const { CENTERED } {
                        edge.shift = centers.add_difference((0, 0), (i, j), neighbor);
                    }
                    let minimum = V::splat(isa, minima[axis]);
                    let mut addresses = [next_outgoing[axis]];
                    let store = inlined!(|cost: V, []: [V; 0], [message]: [&mut V; 1]| {
                        *message = cost.wrapping_sub(minimum).min(caps);
                        prefetch(&mut addresses);
                    });
                    let sink = build_sink([], [self.messages.get_mut(outgoing[axis])], store);
                    self.smoothness.send_message(&self.band, self.half_beliefs.get(axis), &edge, sink);
                }
            }
            bound
        })
    }

    /// Gives each chain half of the belief, minus the message from ahead, plus the cap. Returns their minima.
    #[inline(always)]
    fn split_belief(
        &mut self,
        (i, j): Pixel,
        from_behind: [usize; 2],
        from_ahead: [usize; 2],
        mut prefetch_addresses: [*const V; 2],
    ) -> [u64; 2] {
        let distances = self.pixel_distances.get(self.get_index((i, j)));
        let cap = V::splat(self.isa, get_message_cap(&self.problem));
        let [horizontal, vertical] = self.half_beliefs.get_pair_mut([0, 1]);
        let mut minima = [V::splat_max(self.isa); 2];
        for (chunk, &band_mask) in self.distances.get_band_masks(i).iter().enumerate() {
            let range = self.band.layout.get_range(chunk, &self.band.rows[j].allowed);
            let get_message = inlined!(|plane: usize| &self.messages.get(plane)[range.clone()]);
            let behind = [get_message(from_behind[0]), get_message(from_behind[1])];
            let ahead = [get_message(from_ahead[0]), get_message(from_ahead[1])];
            let outputs = [&mut horizontal[range.clone()], &mut vertical[range.clone()]];
            for (v, distance) in distances[range.clone()].iter().enumerate() {
                let ahead = [ahead[0][v], ahead[1][v]];
                let messages = behind[0][v].wrapping_add(behind[1][v]).wrapping_add(ahead[0].wrapping_add(ahead[1]));
                prefetch(&mut prefetch_addresses);
                let belief = distance.wrapping_add(messages);
                let halves = [belief.halve(), belief.wrapping_sub(belief.halve())];
                for axis in 0..2 {
                    let cost = halves[axis].wrapping_add(cap).wrapping_sub(ahead[axis]).or(band_mask);
                    outputs[axis][v] = cost;
                    minima[axis] = minima[axis].min(cost);
                }
            }
        }
        [minima[0].reduce_min(), minima[1].reduce_min()]
    }

    /// Labels the pixels in raster order, each conditioned on its labeled neighbors and on the messages from the
    /// others. Returns the doubled energy and the labels.
    fn decode(&self, job: Job) -> Outcome<(u64, Vec<Label>)> {
        let (band, size) = (&self.band, self.problem.source);
        let mut row_minima = vec![V::splat(self.isa, 0); band.layout.height];
        let mut neighbors = Vec::new();
        let mut labels = Vec::with_capacity(size.pixel_count());
        let mut energy = 0;
        for j in 0..size.height {
            job.check_progress(0.0)?;
            for pixel in (0..size.width).map(|i| (i, j)) {
                if CONSTRAINED && !CENTERED && j > 0 {
                    // Each label depends on the previous one, which defeats out-of-order execution.
                    let later_pixel = (size.width.min(pixel.0 + PREFETCH_DISTANCE) - 1, j);
                    let above: Label = labels[self.get_index(later_pixel) - size.width];
                    self.prefetch_neighborhood(later_pixel, (above.0, above.1 + 1));
                }
                neighbors.clear();
                for (neighbor, step) in self.get_neighbors(pixel, -1).into_iter().zip([(1, 0), (0, 1)]) {
                    let Some(neighbor) = neighbor else { continue };
                    let step = if CENTERED { job.centers.add_difference(step, neighbor, pixel) } else { step };
                    neighbors.push(FixedNeighbor { label: labels[self.get_index(neighbor)], step });
                }
                let compute_smoothness = |label| -> u64 {
                    neighbors
                        .iter()
                        .map(|neighbor| self.smoothness.compute_cost(neighbor.label, label, neighbor.step))
                        .sum()
                };
                let planes = self.get_decoding_planes(pixel);
                let mut candidates = band.get_labels(pixel);
                if const { CONSTRAINED && !CENTERED } {
                    for neighbor in &neighbors {
                        candidates = self.smoothness.restrict_labels(candidates, neighbor.label, neighbor.step);
                    }
                } else {
                    candidates[1] = self.find_best_rows(pixel, planes, &neighbors, &mut row_minima);
                }
                let center = self.problem.get_center_label(pixel.0, pixel.1);
                let get_key = |label| {
                    let belief: u64 = planes.iter().map(|plane| band.get_cost(plane, pixel, label)).sum();
                    (belief + compute_smoothness(label), compute_l1_distance(label, center))
                };
                let (label, _) = find_best_label(candidates, get_key).expect("a continuous band has a feasible label");
                energy += band.get_cost(planes[0], pixel, label) + compute_smoothness(label);
                labels.push(label);
            }
        }
        Ok((energy, labels))
    }

    /// Returns a pixel's local distances, and the messages from its two unlabeled neighbors.
    #[inline(always)]
    fn get_decoding_planes(&self, pixel: Pixel) -> [&[V]; 3] {
        let [from_right, from_below] = self.get_message_indices(pixel, 1).map(|plane| self.messages.get(plane));
        [self.pixel_distances.get(self.get_index(pixel)), from_right, from_below]
    }

    /// Prefetches the decoding planes of `pixel` in the 3×3 neighborhood of a label.
    fn prefetch_neighborhood(&self, pixel: Pixel, (u, v): Label) {
        let layout = self.band.layout;
        let first_row = v.saturating_sub(self.band.rows[pixel.1].origin + 1);
        let first_column = u.saturating_sub(self.band.columns[pixel.0].origin + 1);
        for column in first_column..first_column + layout.chunk_count.min(3) {
            let offset = layout.get_offset(column % layout.chunk_count, first_row);
            let mut addresses = self.get_decoding_planes(pixel).map(|plane| plane.as_ptr().wrapping_add(offset));
            (0..3).for_each(|_| prefetch(&mut addresses));
        }
    }

    /// Returns the smallest range of v that contains every minimum of the sum of `planes` and T from `neighbors`.
    #[inline(never)]
    fn find_best_rows(
        &self,
        (i, j): Pixel,
        planes: [&[V]; 3],
        neighbors: &[FixedNeighbor],
        row_minima: &mut [V],
    ) -> Range<usize> {
        let (isa, layout, penalty, span) = (self.isa, self.band.layout, self.problem.penalty, &self.band.rows[j]);
        let row_minima = &mut row_minima[..span.allowed.len()];
        vectorized!(isa, {
            row_minima.fill(V::splat_max(isa));
            let next = self.get_neighbors((i, j), 1)[0].unwrap_or((i, j));
            let mut addresses = self.get_decoding_planes(next).map(<[V]>::as_ptr);
            let cap = V::splat(isa, self.smoothness.max_cost);
            for chunk in 0..layout.chunk_count {
                // For each neighbor: the horizontal part of T at the nearest tabulated rigid index, and the distance
                // to that index. The distance is nonzero only in a centered band.
                let get_column_penalty = inlined!(|neighbor: &FixedNeighbor| {
                    let rigid = (neighbor.label.0 + 1).cast_signed() + neighbor.step.0
                        - self.band.columns[i].origin.cast_signed();
                    let nearest = rigid.clamp(0, layout.width.cast_signed() + 1);
                    (
                        self.column_penalties[nearest.cast_unsigned() * layout.chunk_count + chunk],
                        rigid.abs_diff(nearest) as u64,
                    )
                });
                let mut shared_penalty = V::splat(isa, 0);
                if const { !CENTERED } {
                    for neighbor in neighbors {
                        shared_penalty = shared_penalty.saturating_add(get_column_penalty(neighbor).0);
                    }
                }
                let start = layout.get_offset(chunk, span.allowed.start);
                let [distances, from_right, from_below] = planes.map(|plane| &plane[start..][..row_minima.len()]);
                for (row, minimum) in row_minima.iter_mut().enumerate() {
                    let mut cost = distances[row].saturating_add(from_right[row].wrapping_add(from_below[row]));
                    if const { CENTERED } {
                        // Truncated T does not separate into a horizontal and a vertical part.
                        for neighbor in neighbors {
                            let (column_penalty, excess) = get_column_penalty(neighbor);
                            let deformation = compute_deformation(neighbor.label.1, span.origin + row, neighbor.step.1);
                            let is_forbidden = CONSTRAINED && (excess > 0 || deformation > 1);
                            let remainder = if is_forbidden { V::MAX } else { penalty * (excess + deformation) };
                            cost =
                                cost.saturating_add(column_penalty.saturating_add(V::splat(isa, remainder)).min(cap));
                        }
                    }
                    *minimum = minimum.min(cost.saturating_add(shared_penalty));
                    prefetch(&mut addresses);
                }
            }
            let (mut best_cost, mut best_rows) = (u64::MAX, 0..0);
            for (v, minima) in span.get_labels().zip(row_minima.iter()) {
                let mut cost = minima.reduce_min();
                if const { !CENTERED } {
                    for neighbor in neighbors {
                        cost += penalty * compute_deformation(neighbor.label.1, v, neighbor.step.1);
                    }
                }
                if cost <= best_cost {
                    best_rows = if cost < best_cost { v } else { best_rows.start }..v + 1;
                    best_cost = cost;
                }
            }
            best_rows
        })
    }

    fn prune_with_trees(&mut self, job: Job) -> Outcome<()> {
        let trees = self.trees.get_or_insert_with(|| Box::new(TreeSolver::new(self.isa, self.problem, false)));
        match trees
            .optimize_trees(job, |totals| job.check_progress(to_energy(totals.iter().copied().fold(0, u64::max))))
        {
            Err(StopReason::Saturated) => Ok(()),
            outcome => outcome,
        }
    }
}

impl<V: Lanes, const CONSTRAINED: bool, const CENTERED: bool> Solve for TrwsSolver<V, CONSTRAINED, CENTERED> {
    fn solve(&mut self, job: Job) -> Outcome<Vec<Solution>> {
        if const { CONSTRAINED && !CENTERED } && (job.exceeds_bound)(f64::INFINITY) {
            self.prune_with_trees(job)?;
        }
        let size = self.problem.source;
        self.distances.load_targets(&job);
        let mut best = (u64::MAX, Vec::new());
        let mut bounds = Vec::<i64>::new();
        for iteration in 0..self.problem.iterations {
            let mut bound = 0;
            for direction in [1, -1] {
                let is_first_pass = iteration == 0 && direction > 0;
                bound = 0;
                for row in 0..size.height {
                    if is_first_pass {
                        let plane_rows = self.band.rows[row].allowed.clone();
                        self.distances.fill_row(&job, row, plane_rows, &mut self.pixel_distances, row * size.width);
                    }
                    let j = if direction > 0 { row } else { size.height - 1 - row };
                    bound += self.pass_messages(job.centers, j, direction, is_first_pass);
                    // The remaining rows' contributions are known to be nonnegative only in the first pass.
                    job.check_progress(if is_first_pass || row + 1 == size.height { bound as f64 / 2.0 } else { 0.0 })?;
                }
            }
            best = best.min(self.decode(job)?);
            let has_converged = bounds.last().is_some_and(|last| (bound - last) * INVERSE_TOLERANCE <= bound);
            bounds.push(bound);
            if has_converged || bound >= best.0.cast_signed() {
                break;
            }
        }
        let lower_bounds = bounds.into_iter().map(|bound| bound as f64 / 2.0).collect();
        Ok(vec![Solution { energy: to_energy(best.0), labels: best.1, lower_bounds }])
    }
}
