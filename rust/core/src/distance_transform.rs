//! Unconstrained messages: the L1 distance transform of a cost plane, in linear time.
//!
//! ```text
//! m(w) = min over w' of  plane(w') + λ·|w - s - w'|₁,  where s is the rigid step
//! ```
//!
//! A lane holds a strip of `chunk_count` adjacent indices. Two chamfer passes transform each strip independently. A
//! logarithmic scan then computes the costs that enter each strip from the left and from the right.

use std::ops::Range;

use crate::{band::Edge, lanes::Lanes, message::Sink, plane::Layout};

pub(crate) struct DistanceTransform<V> {
    layout: Layout,
    penalty: u64,
    used_lane_count: usize,
    /// The penalty for a distance of 1, 2, 4, 8 and 16 lanes.
    scan_penalties: [V; 5],
    strips: Vec<V>,
    /// For each row, the costs that enter each strip from the left and from the right.
    carries: Vec<[V; 2]>,
}

impl<V: Lanes> DistanceTransform<V> {
    pub fn new(isa: V::Isa, layout: Layout, penalty: u64) -> Self {
        let zero = V::splat(isa, 0);
        let get_penalty =
            |lanes: usize| V::splat(isa, penalty * (lanes / layout.batch_size * layout.chunk_count) as u64);
        Self {
            layout,
            penalty,
            used_lane_count: layout.width.div_ceil(layout.chunk_count) * layout.batch_size,
            scan_penalties: [1, 2, 4, 8, 16].map(get_penalty),
            strips: vec![zero; layout.vector_count()],
            carries: vec![[zero; 2]; layout.height],
        }
    }

    /// Passes each vector of the message from `plane` to `sink`.
    #[inline(always)]
    pub fn send_message(&mut self, plane: &[V], edge: &Edge, mut sink: impl Sink<V>) {
        let Self { layout, penalty, used_lane_count, scan_penalties, .. } = *self;
        let Edge { shift, sender_rows, receiver_rows } = edge;
        assert!(receiver_rows.end <= layout.height && layout.vector_count() <= sink.len());
        let isa = plane[0].isa();
        let get_penalty = inlined!(|distance: usize| V::splat(isa, penalty * distance as u64));
        let (row_count, forbidden) = (sender_rows.len(), V::splat_max(isa));
        let strips = &mut self.strips[..layout.chunk_count * row_count];
        let carries = &mut self.carries[..row_count];
        transform_strips(layout, plane, sender_rows, get_penalty(1), strips);

        let (first, last) = (&strips[..row_count], &strips[(layout.chunk_count - 1) * row_count..][..row_count]);
        for (row, carry) in carries.iter_mut().enumerate() {
            let (mut from_left, mut from_right) = (forbidden, forbidden);
            // This is a macro because lane offsets must be constants.
            macro_rules! scan {
                ($($power:literal)+) => {$({
                    const OFFSET: isize = 1 << $power;
                    if const { OFFSET < V::LANES as isize } && OFFSET as usize >= layout.batch_size {
                        if OFFSET as usize == layout.batch_size {
                            from_left = last[row].offset_lanes::<{ -OFFSET }>(forbidden);
                            from_right = first[row].offset_lanes::<OFFSET>(forbidden);
                        }
                        if OFFSET as usize + layout.batch_size < used_lane_count {
                            let penalty = scan_penalties[$power];
                            let shifted = from_left.offset_lanes::<{ -OFFSET }>(forbidden);
                            from_left = from_left.min(shifted.saturating_add(penalty));
                            let shifted = from_right.offset_lanes::<OFFSET>(forbidden);
                            from_right = from_right.min(shifted.saturating_add(penalty));
                        }
                    }
                })+};
            }
            scan!(0 1 2 3 4);
            *carry = [from_left, from_right];
        }

        for chunk in 0..layout.chunk_count {
            // The transform is read one rigid step back. Just outside a strip, it is the nearer end's value plus λ.
            let sender_chunk = chunk.cast_signed() - shift.0;
            let nearest_chunk = sender_chunk.clamp(0, layout.chunk_count.cast_signed() - 1);
            let strip = &strips[nearest_chunk.cast_unsigned() * row_count..][..row_count];
            let strip_penalty = get_penalty(sender_chunk.abs_diff(nearest_chunk));
            let left_penalty = get_penalty((sender_chunk + 1).cast_unsigned());
            let right_penalty = get_penalty((layout.chunk_count.cast_signed() - sender_chunk).cast_unsigned());
            let get_cost = inlined!(|row: usize| {
                let [from_left, from_right] = carries[row];
                let carry = from_left.saturating_add(left_penalty).min(from_right.saturating_add(right_penalty));
                strip[row].saturating_add(strip_penalty).min(carry)
            });
            for v in receiver_rows.clone() {
                let sender_row = v.wrapping_sub(sender_rows.start).wrapping_add_signed(-shift.1);
                let cost = if sender_row < row_count {
                    get_cost(sender_row)
                } else {
                    let row = if sender_row.cast_signed() < 0 { 0 } else { row_count - 1 };
                    get_cost(row).saturating_add(get_penalty(sender_row.cast_signed().abs_diff(row.cast_signed())))
                };
                // SAFETY: the assertion above has checked every chunk and row.
                unsafe { sink.write(layout.get_offset(chunk, v), cost) };
            }
        }
    }
}

/// Writes the distance transform of each lane's strip to `strips`, which holds only `rows` of each chunk.
#[inline(always)]
fn transform_strips<V: Lanes>(layout: Layout, plane: &[V], rows: &Range<usize>, penalty: V, strips: &mut [V]) {
    let (row_count, forbidden) = (rows.len(), V::splat_max(penalty.isa()));
    for chunk in 0..layout.chunk_count {
        let (finished, remaining) = strips.split_at_mut(chunk * row_count);
        let costs = &plane[layout.get_range(chunk, rows)];
        let left = if chunk == 0 { costs } else { &finished[(chunk - 1) * row_count..] };
        let mut above = forbidden;
        for ((output, &cost), &left) in remaining.iter_mut().zip(costs).zip(left) {
            above = cost.min(left.saturating_add(penalty)).min(above.saturating_add(penalty));
            *output = above;
        }
    }
    for chunk in (0..layout.chunk_count).rev() {
        let (costs, finished) = strips[chunk * row_count..].split_at_mut(row_count);
        let mut below = forbidden;
        for (row, cost) in costs.iter_mut().enumerate().rev() {
            let right = finished.get(row).copied().unwrap_or(forbidden);
            below = cost.min(right.saturating_add(penalty)).min(below.saturating_add(penalty));
            *cost = below;
        }
    }
}
