//! Pseudo two-dimensional warping, P2DW, and its first-order strip extension, FOSE (equations 5 and 6).
//!
//! Each source column i is a chain that is warped into a strip: the target columns within Δ of a center c. For P2DW,
//! Δ is 0. A second chain selects the centers. With labels w and w' in the strip and in the band:
//!
//! ```text
//! within a column   C_ijc(w) = d(ij, w) + min over w' of  C_i,j-1,c(w') + T_cv(w', w)
//! between columns   A_i(c)   = min over w of C_iJc(w)  +  min over c' of  A_i-1(c') + J·T_h(c', c)
//! energy            E        = min over c of A_I(c)
//! ```
//!
//! Equation 6 also penalizes the deviation from the center. Here it is free, up to Δ.
//!
//! The code transposes both images, so that a column is a row of distances and a strip is a range of plane rows.

use std::ops::Range;

use super::{Job, Outcome, Solution, Solve, check_unsaturated, to_energy};
use crate::{
    band::Band,
    distance::{LocalDistances, TILE_WIDTH, Tile},
    lanes::Lanes,
    message::{MinConvolution, build_sink},
    params::Problem,
    plane::{Label, Planes},
    smoothness::{ChainNode, Smoothness, compute_deformation},
};

/// The cost of a center whose strip is outside the band.
const UNREACHABLE: u64 = u64::MAX;

/// Returns the memory that a solver needs, in vectors.
pub(super) fn count_vectors<V: Lanes>(problem: &Problem, needs_labels: bool) -> usize {
    let problem = &problem.transpose();
    let layout = Band::select_layout::<V>(problem);
    let plane_count = (1 + usize::from(needs_labels)) * problem.source.width + 3;
    let totals = problem.source.height * problem.target.height * size_of::<u64>() / size_of::<V>();
    LocalDistances::<V>::count_vectors(problem, layout) + plane_count * layout.vector_count() + totals
}

pub(super) struct StripSolver<V: Lanes> {
    isa: V::Isa,
    problem: Problem,
    band: Band,
    needs_labels: bool,
    distances: LocalDistances<V>,
    convolution: MinConvolution<V>,
    row_distances: Planes<V>,
    /// The costs of a chain up to each pixel: all of them if labels are needed, and otherwise the last two.
    chain: Planes<V>,
}

impl<V: Lanes> StripSolver<V> {
    pub fn new(isa: V::Isa, problem: Problem, needs_labels: bool) -> Self {
        let problem = problem.transpose();
        let (band, length) = (Band::new::<V>(&problem), problem.source.width);
        Self {
            isa,
            problem,
            needs_labels,
            distances: LocalDistances::new(isa, problem, &band),
            convolution: MinConvolution::new(isa, band.layout, problem.penalty),
            row_distances: Planes::new(isa, length, band.layout.vector_count()),
            chain: Planes::new(isa, if needs_labels { length } else { 2 }, band.layout.vector_count()),
            band,
        }
    }

    fn get_slot(&self, i: usize) -> usize {
        if self.needs_labels { i } else { i % 2 }
    }

    /// Returns the plane rows of source row `j` that are in the strip around `center`.
    fn get_strip_rows(&self, j: usize, center: usize) -> Range<usize> {
        let span = &self.band.rows[j];
        let (strip, labels) =
            (self.problem.y_axis().get_neighborhood(center, self.problem.deviation), span.get_labels());
        strip.start.max(labels.start) - span.origin..strip.end.min(labels.end) - span.origin
    }

    /// Extends the chain over `columns`: within the strip `rows`, or without `VERTICAL` within each of those rows.
    #[inline(never)]
    fn extend_chain<const VERTICAL: bool>(&mut self, columns: Range<usize>, rows: &Range<usize>) {
        vectorized!(self.isa, {
            if columns.start == 0 {
                for chunk in 0..self.band.layout.chunk_count {
                    let range = self.band.layout.get_range(chunk, rows);
                    self.chain.get_mut(0)[range.clone()].copy_from_slice(&self.row_distances.get(0)[range]);
                }
            }
            for i in columns.start.max(1)..columns.end {
                let [sender, costs] = self.chain.get_pair_mut([self.get_slot(i - 1), self.get_slot(i)]);
                let add_message = inlined!(|message: V, [distance]: [V; 1], [cost]: [&mut V; 1]| {
                    *cost = message.saturating_add(distance);
                });
                let edge = self.band.get_horizontal_edge(i - 1, i, rows);
                let sink = build_sink([self.row_distances.get(i)], [costs], add_message);
                self.convolution.send_message::<VERTICAL>(sender, &edge, sink);
            }
        })
    }

    /// Returns the minimum cost of a complete chain that ends in `rows`.
    fn find_min_cost(&self, rows: Range<usize>) -> u64 {
        let plane = self.chain.get(self.get_slot(self.problem.source.width - 1));
        vectorized!(self.isa, self.band.layout.find_lane_minima(plane, &rows).reduce_min())
    }

    /// Returns the minimum cost of source row `j` in the strip around each of `centers`.
    fn compute_strip_costs(&mut self, job: &Job, j: usize, centers: Range<usize>) -> Vec<u64> {
        let rows = self.get_strip_rows(j, centers.start).start..self.get_strip_rows(j, centers.end - 1).end;
        let width = self.problem.source.width;
        if self.problem.deviation == 0 {
            for columns in (0..width).step_by(TILE_WIDTH).map(|start| start..width.min(start + TILE_WIDTH)) {
                let tile = Tile { j, columns: columns.clone(), plane_rows: rows.clone() };
                self.distances.fill_tile(job, tile, &mut self.row_distances, 0);
                self.extend_chain::<false>(columns, &rows);
            }
            return rows.map(|row| self.find_min_cost(row..row + 1)).collect();
        }
        self.distances.fill_row(job, j, rows, &mut self.row_distances, 0);
        let compute_cost = |center| {
            let rows = self.get_strip_rows(j, center);
            self.extend_chain::<true>(0..width, &rows);
            self.find_min_cost(rows)
        };
        centers.map(compute_cost).collect()
    }

    /// Returns the cost of the best chain into `center` and its previous center, given the previous row's `totals`.
    fn find_best_predecessor(&self, totals: &[u64], center: usize) -> (u64, usize) {
        let penalty = self.problem.penalty * self.problem.source.width as u64;
        [1, 0, 2]
            .into_iter()
            .filter_map(|step| center.checked_sub(step))
            .map(|previous| {
                (totals[previous].saturating_add(penalty * compute_deformation(previous, center, 1)), previous)
            })
            .min_by_key(|candidate| candidate.0)
            .expect("a step of 0 is always allowed")
    }

    /// Returns the labels of the original, untransposed problem in row-major order.
    fn backtrack(&mut self, job: &Job, totals: &[Vec<u64>], last_center: usize) -> Outcome<Vec<Label>> {
        let mut centers = vec![last_center; totals.len()];
        for j in (1..totals.len()).rev() {
            centers[j - 1] = self.find_best_predecessor(&totals[j - 1], centers[j]).1;
        }
        let smoothness = Smoothness::<V, true, false>::new(self.isa, self.problem, &self.band);
        let mut labels = vec![(0, 0); self.problem.source.pixel_count()];
        for (j, &center) in centers.iter().enumerate() {
            job.check_progress(0.0)?;
            let (rows, origin) = (self.get_strip_rows(j, center), self.band.rows[j].origin);
            self.compute_strip_costs(job, j, center..center + 1);
            let mut next = None;
            for i in (0..self.problem.source.width).rev() {
                let allowed = [self.band.columns[i].get_labels(), origin + rows.start..origin + rows.end];
                let node = ChainNode { pixel: (i, j), plane: self.chain.get(i), labels: allowed, min_cost: 0 };
                let (u, v) = *next.insert(match next {
                    None => smoothness.select_last_label(&self.band, &node),
                    Some(next) => smoothness.select_previous_label(&self.band, &node, next, (1, 0)),
                });
                labels[i * centers.len() + j] = (v, u);
            }
        }
        Ok(labels)
    }
}

impl<V: Lanes> Solve for StripSolver<V> {
    fn solve(&mut self, job: Job) -> Outcome<Vec<Solution>> {
        let job = &Job { source: job.source.transpose(), targets: &[job.targets[0].transpose()], ..job };
        let axis = self.problem.y_axis();
        self.distances.load_targets(job);
        let mut totals: Vec<Vec<u64>> = Vec::new();
        for j in 0..axis.source_length {
            let centers = axis.get_neighborhood(axis.get_identity(j), axis.band + self.problem.deviation);
            let mut costs = vec![UNREACHABLE; axis.target_length];
            for (center, cost) in centers.clone().zip(self.compute_strip_costs(job, j, centers)) {
                let previous = totals.last().map_or(0, |totals| self.find_best_predecessor(totals, center).0);
                costs[center] = check_unsaturated(cost)?.saturating_add(previous);
            }
            job.check_progress(to_energy(costs.iter().copied().fold(UNREACHABLE, u64::min)))?;
            totals.push(costs);
        }
        let (last_totals, identity) = (&totals[axis.source_length - 1], axis.get_identity(axis.source_length - 1));
        let last_center = (0..axis.target_length)
            .min_by_key(|&center| (last_totals[center], center.abs_diff(identity)))
            .expect("the target is not empty");
        let labels = if self.needs_labels { self.backtrack(job, &totals, last_center)? } else { Vec::new() };
        Ok(vec![Solution { energy: to_energy(last_totals[last_center]), labels, ..Solution::default() }])
    }
}
