//! The smoothness term T between neighbors, with or without the constraints: its messages, and backtracking.

use std::ops::Range;

use crate::{
    band::{Band, Edge, Pixel, Step},
    centered::reduce_shift,
    distance_transform::DistanceTransform,
    lanes::Lanes,
    message::{MinConvolution, Sink},
    params::Problem,
    plane::Label,
};

/// Ranges of u and v.
pub(crate) type LabelRanges = [Range<usize>; 2];

/// One pixel of a chain: the minimum cost of the chain up to that pixel, for each of its labels.
pub(crate) struct ChainNode<'a, V> {
    pub pixel: Pixel,
    pub plane: &'a [V],
    pub labels: LabelRanges,
    /// The minimum over `labels`, or a lower bound on it if T is not truncated.
    pub min_cost: u64,
}

/// With `CENTERED`, T is truncated at the discontinuity penalty. The caller truncates the messages.
pub(crate) struct Smoothness<V: Lanes, const CONSTRAINED: bool, const CENTERED: bool> {
    problem: Problem,
    /// The discontinuity penalty, or `u64::MAX`.
    pub max_cost: u64,
    convolution: MinConvolution<V>,
    transform: DistanceTransform<V>,
    shifted_plane: Vec<V>,
}

impl<V: Lanes, const CONSTRAINED: bool, const CENTERED: bool> Smoothness<V, CONSTRAINED, CENTERED> {
    pub fn new(isa: V::Isa, problem: Problem, band: &Band) -> Self {
        Self {
            problem,
            max_cost: problem.discontinuity_penalty.unwrap_or(u64::MAX),
            convolution: MinConvolution::new(isa, band.layout, problem.penalty),
            transform: DistanceTransform::new(isa, band.layout, problem.penalty),
            shifted_plane: vec![V::splat(isa, 0); if CENTERED { band.layout.vector_count() } else { 0 }],
        }
    }

    /// Passes each vector of the untruncated message from `plane` to `sink`.
    #[inline(always)]
    pub fn send_message(&mut self, band: &Band, plane: &[V], edge: &Edge, sink: impl Sink<V>) {
        let (mut plane, mut edge) = (plane, edge);
        let reduced_edge;
        if const { CENTERED } && (edge.shift.0.abs() > 1 || edge.shift.1.abs() > 1) {
            let penalty = (!CONSTRAINED).then_some(self.problem.penalty);
            let shift = reduce_shift(band, plane, edge.shift, penalty, &mut self.shifted_plane);
            reduced_edge = Edge { shift, ..edge.clone() };
            (plane, edge) = (&self.shifted_plane, &reduced_edge);
        }
        if const { CONSTRAINED } {
            self.convolution.send_message::<true>(plane, edge, sink);
        } else {
            self.transform.send_message(plane, edge, sink);
        }
    }

    /// Returns T for neighbors with the labels `from` and `to`, whose rigid step is `step`. Without `CENTERED`, the
    /// labels must satisfy the constraints.
    #[inline(always)]
    pub fn compute_cost(&self, from: Label, to: Label, step: Step) -> u64 {
        let [x, y] = [compute_deformation(from.0, to.0, step.0), compute_deformation(from.1, to.1, step.1)];
        match CENTERED {
            true if CONSTRAINED && x.max(y) > 1 => self.max_cost,
            true => self.max_cost.min(self.problem.penalty * (x + y)),
            false => self.problem.penalty * (x + y),
        }
    }

    /// Restricts `labels` to those that the constraints allow at `step` from a neighbor with the label `from`.
    #[inline(always)]
    pub fn restrict_labels(&self, [columns, rows]: LabelRanges, from: Label, step: Step) -> LabelRanges {
        let restrict = |range: Range<usize>, from: usize, step: isize| {
            range.start.max(from.saturating_add_signed(step - 1))..range.end.min(from.saturating_add_signed(step + 2))
        };
        if CONSTRAINED { [restrict(columns, from.0, step.0), restrict(rows, from.1, step.1)] } else { [columns, rows] }
    }

    /// Returns the label with the minimum cost at a node. Ties go to the one nearest to the center of its band.
    pub fn select_last_label(&self, band: &Band, node: &ChainNode<V>) -> Label {
        let center = self.problem.get_center_label(node.pixel.0, node.pixel.1);
        let [columns, rows] = node.labels.clone();
        let (i, j) = node.pixel;
        let mut best = (u64::MAX, 0, 0, 0);
        for u in columns {
            let start = band.get_element_offset::<V>(u - band.columns[i].origin, rows.start - band.rows[j].origin);
            for (v, costs) in rows.clone().zip(V::as_elements(node.plane)[start..].chunks_exact(V::LANES)) {
                let cost = costs[0].into();
                if cost <= best.0 {
                    best = best.min((cost, compute_l1_distance((u, v), center), v, u));
                }
            }
        }
        (best.3, best.2)
    }

    /// Returns the best label of a node, given the label of the next pixel, which is `step` away. Ties go to the
    /// smaller deformation.
    #[inline(always)]
    pub fn select_previous_label(&self, band: &Band, node: &ChainNode<V>, next: Label, step: Step) -> Label {
        let get_cost = |label| band.get_cost(node.plane, node.pixel, label);
        let rigid = (next.0.wrapping_add_signed(-step.0), next.1.wrapping_add_signed(-step.1));
        let is_allowed = node.labels[0].contains(&rigid.0) && node.labels[1].contains(&rigid.1);
        if is_allowed && get_cost(rigid) <= node.min_cost + self.problem.penalty.min(self.max_cost) {
            return rigid;
        }
        let best = find_best_label(self.restrict_labels(node.labels.clone(), next, (-step.0, -step.1)), |label| {
            let deformation =
                compute_deformation(label.0, next.0, step.0) + compute_deformation(label.1, next.1, step.1);
            (get_cost(label) + self.problem.penalty * deformation, deformation)
        });
        match best {
            Some((label, (cost, _))) if cost <= node.min_cost.saturating_add(self.max_cost) => label,
            _ => self.select_last_label(band, node),
        }
    }
}

/// Returns the difference, on one axis, between the step from `from` to `to` and the rigid step.
#[inline(always)]
pub(crate) fn compute_deformation(from: usize, to: usize, rigid_step: isize) -> u64 {
    (to.cast_signed() - from.cast_signed()).abs_diff(rigid_step) as u64
}

#[inline(always)]
pub(crate) fn compute_l1_distance(a: Label, b: Label) -> u64 {
    (a.0.abs_diff(b.0) + a.1.abs_diff(b.1)) as u64
}

/// Returns the first label with the minimum key, and that key.
#[inline(always)]
pub(crate) fn find_best_label(
    [columns, rows]: LabelRanges,
    get_key: impl Fn(Label) -> (u64, u64),
) -> Option<(Label, (u64, u64))> {
    let mut best = ((0, 0), (u64::MAX, 0));
    for v in rows {
        for u in columns.clone() {
            let key = get_key((u, v));
            if key < best.1 {
                best = ((u, v), key);
            }
        }
    }
    (best.1.0 < u64::MAX).then_some(best)
}
