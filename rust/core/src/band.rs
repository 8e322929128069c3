//! The band: the labels that each source pixel may take, and those that its cost plane covers.
//!
//! A pixel's label is within a radius of its identity position on each axis. Its plane covers little more than those
//! labels, so time and memory are proportional to the band's area. An *index* is relative to the plane's origin, and a
//! *label* to the target's. Without a radius, every plane covers the whole target and the two are equal.
//!
//! The labels of a band that is centered on a flow are defined in [`centered`](crate::centered).

use std::ops::Range;

use crate::{
    image::Size,
    lanes::Lanes,
    params::{Axis, Problem},
    plane::{Label, Layout},
};

/// A source pixel, (i, j).
pub(crate) type Pixel = (usize, usize);

/// An (x, y) difference of labels or indices.
pub(crate) type Step = (isize, isize);

/// The extent, on one axis, of the planes of one source column or row.
#[derive(Clone)]
pub(crate) struct Span {
    /// The label at index 0.
    pub origin: usize,
    /// The number of indices. With a local context it may exceed the number of allowed ones.
    pub length: usize,
    /// The indices within the band.
    pub allowed: Range<usize>,
}

impl Span {
    fn new(axis: Axis, position: usize, plane_radius: usize) -> Self {
        let covered = axis.get_neighborhood(axis.get_identity(position), plane_radius);
        let window = axis.get_window(position);
        let origin = covered.start;
        Self { origin, length: covered.len(), allowed: window.start - origin..window.end - origin }
    }

    pub fn get_labels(&self) -> Range<usize> {
        self.origin + self.allowed.start..self.origin + self.allowed.end
    }
}

/// The geometry of a message from one pixel's plane to a neighbor's.
#[derive(Clone)]
pub(crate) struct Edge {
    /// Equal displacement maps the sender's index p to the receiver's index p + `shift`. The message kernels need a
    /// horizontal shift of -1, 0 or 1.
    pub shift: Step,
    pub sender_rows: Range<usize>,
    pub receiver_rows: Range<usize>,
}

#[derive(Clone)]
pub(crate) struct Band {
    pub layout: Layout,
    pub columns: Vec<Span>,
    pub rows: Vec<Span>,
    element_offsets: Vec<usize>,
}

impl Band {
    pub fn new<V: Lanes>(problem: &Problem) -> Self {
        let layout = Self::select_layout::<V>(problem);
        let build_spans = |axis: Axis, plane_length: usize, covers_target: bool| {
            let radius = if covers_target { axis.target_length } else { axis.compute_plane_radius() };
            let build_span = |position| match problem.is_centered() {
                true => Span { origin: position, length: plane_length, allowed: 0..plane_length },
                false => Span::new(axis, position, radius),
            };
            (0..axis.source_length).map(build_span).collect()
        };
        Self {
            layout,
            columns: build_spans(problem.x_axis(), layout.width, layout.width >= problem.target.width),
            rows: build_spans(problem.y_axis(), layout.height, false),
            element_offsets: layout.compute_element_offsets::<V>(),
        }
    }

    /// Planes have the target's width if narrower ones would save no vector, or would need a shift above 1.
    pub fn select_layout<V: Lanes>(problem: &Problem) -> Layout {
        let build_layout = |width, height| Layout::new::<V>(Size { width, height }, problem.batch_size);
        if problem.is_centered() {
            return build_layout(2 * problem.band[0] + 1, 2 * problem.band[1] + 1);
        }
        let [width, height] = [problem.x_axis(), problem.y_axis()]
            .map(|axis| axis.target_length.min(2 * axis.compute_plane_radius() + 1));
        let (narrow, wide) = (build_layout(width, height), build_layout(problem.target.width, height));
        if narrow.chunk_count < wide.chunk_count && problem.target.width <= 2 * problem.source.width {
            narrow
        } else {
            wide
        }
    }

    /// Returns the edge from column `sender` to column `receiver` of one source row, on `rows` of their planes.
    #[inline(always)]
    pub fn get_horizontal_edge(&self, sender: usize, receiver: usize, rows: &Range<usize>) -> Edge {
        let shift = (compute_shift(&self.columns, sender, receiver), 0);
        Edge { shift, sender_rows: rows.clone(), receiver_rows: rows.clone() }
    }

    /// Returns the edge from row `sender` to row `receiver` of one source column.
    #[inline(always)]
    pub fn get_vertical_edge(&self, sender: usize, receiver: usize) -> Edge {
        let shift = (0, compute_shift(&self.rows, sender, receiver));
        Edge {
            shift,
            sender_rows: self.rows[sender].allowed.clone(),
            receiver_rows: self.rows[receiver].allowed.clone(),
        }
    }

    /// Returns, for each source column and chunk, 0 in the allowed lanes and `MAX` in the others.
    pub fn build_masks<V: Lanes>(&self, isa: V::Isa) -> Vec<V> {
        let build_mask = |span: &Span, chunk| -> V {
            self.layout.build_vector(isa, chunk, |index| if span.allowed.contains(&index) { 0 } else { V::MAX })
        };
        let mut masks = Vec::with_capacity(self.columns.len() * self.layout.chunk_count);
        for (i, span) in self.columns.iter().enumerate() {
            if i > 0 && span.allowed == self.columns[i - 1].allowed {
                masks.extend_from_within((i - 1) * self.layout.chunk_count..);
            } else {
                masks.extend((0..self.layout.chunk_count).map(|chunk| build_mask(span, chunk)));
            }
        }
        masks
    }

    /// Returns the ranges of u and v that a pixel may take.
    #[inline(always)]
    pub fn get_labels(&self, (i, j): Pixel) -> [Range<usize>; 2] {
        [self.columns[i].get_labels(), self.rows[j].get_labels()]
    }

    /// Returns the element offset in a plane of the first target's cost at an index.
    #[inline(always)]
    pub fn get_element_offset<V: Lanes>(&self, column: usize, row: usize) -> usize {
        self.element_offsets[column] + row * V::LANES
    }

    /// Returns a label's cost in a pixel's plane, for the first target.
    #[inline(always)]
    pub fn get_cost<V: Lanes>(&self, plane: &[V], (i, j): Pixel, (u, v): Label) -> u64 {
        V::as_elements(plane)[self.get_element_offset::<V>(u - self.columns[i].origin, v - self.rows[j].origin)].into()
    }
}

/// Returns the difference of the plane indices that give `receiver` and `sender` the same displacement.
#[inline(always)]
pub(crate) fn compute_shift(spans: &[Span], sender: usize, receiver: usize) -> isize {
    (receiver + spans[sender].origin).cast_signed() - (sender + spans[receiver].origin).cast_signed()
}
