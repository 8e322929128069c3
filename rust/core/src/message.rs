//! Messages under the monotonicity and continuity constraints (the paper's table 1).
//!
//! A step between neighbors may differ from the rigid step s by one unit on each axis, at a cost of λ for each:
//!
//! ```text
//! m(w) = min over e in {-1, 0, 1}² of  plane(w - s + e) + λ·|e|₁
//! ```
//!
//! This 3×3 min-convolution separates into three horizontal taps followed by three vertical taps.

use std::ops::Range;

use crate::{
    band::Edge,
    lanes::{LaneShifter, Lanes},
    plane::{Column, Layout},
};

/// The consumer of a message, one vector at a time.
///
/// # Safety
/// `write` must be sound for every `offset` below `len`, and `len` must not change.
pub(crate) unsafe trait Sink<V> {
    fn len(&self) -> usize;

    /// # Safety
    /// `offset` must be less than `len`.
    unsafe fn write(&mut self, offset: usize, message: V);
}

/// Returns a sink that passes each vector of a message to `update`, with the vectors at that offset in other planes.
#[inline(always)]
pub(crate) fn build_sink<'a, V: Copy, const INPUTS: usize, const OUTPUTS: usize>(
    inputs: [&'a [V]; INPUTS],
    outputs: [&'a mut [V]; OUTPUTS],
    update: impl FnMut(V, [V; INPUTS], [&mut V; OUTPUTS]),
) -> impl Sink<V> {
    UpdateSink { inputs, outputs, update }
}

struct UpdateSink<'a, V, F, const INPUTS: usize, const OUTPUTS: usize> {
    inputs: [&'a [V]; INPUTS],
    outputs: [&'a mut [V]; OUTPUTS],
    update: F,
}

// SAFETY: `len` is the length of the shortest plane.
unsafe impl<V: Copy, F, const INPUTS: usize, const OUTPUTS: usize> Sink<V> for UpdateSink<'_, V, F, INPUTS, OUTPUTS>
where
    F: FnMut(V, [V; INPUTS], [&mut V; OUTPUTS]),
{
    #[inline(always)]
    fn len(&self) -> usize {
        let input_lengths = self.inputs.iter().map(|plane| plane.len());
        input_lengths.chain(self.outputs.iter().map(|plane| plane.len())).fold(usize::MAX, usize::min)
    }

    #[inline(always)]
    unsafe fn write(&mut self, offset: usize, message: V) {
        // SAFETY: `offset` is less than the length of the shortest plane.
        let inputs = self.inputs.map(inlined!(|plane: &[V]| unsafe { *plane.get_unchecked(offset) }));
        (self.update)(message, inputs, self.outputs.each_mut().map(|plane| unsafe { plane.get_unchecked_mut(offset) }));
    }
}

/// The maximum horizontal offset of a tap: a shift of 1 plus a deformation of 1.
const TAP_RADIUS: usize = 2;

pub(crate) struct MinConvolution<V> {
    layout: Layout,
    penalty: V,
    shifter: LaneShifter<V>,
    /// One for each chunk, and `TAP_RADIUS` more on both sides.
    taps: Vec<Tap<V>>,
}

struct Tap<V> {
    /// The element offset of its [`Column`].
    start: usize,
    /// `MAX` in the lanes that are outside the row.
    outside_mask: V,
}

impl<V: Lanes> MinConvolution<V> {
    pub fn new(isa: V::Isa, layout: Layout, penalty: u64) -> Self {
        let chunks = -TAP_RADIUS.cast_signed()..(layout.chunk_count + TAP_RADIUS).cast_signed();
        let indices = 0..(layout.chunk_count * V::LANES / layout.batch_size).cast_signed();
        let build_tap = |chunk: isize| {
            let get_mask = |index: usize| if indices.contains(&(index.cast_signed() + chunk)) { 0 } else { V::MAX };
            Tap { start: layout.get_column_start::<V>(chunk), outside_mask: layout.build_vector(isa, 0, get_mask) }
        };
        let taps = chunks.map(build_tap).collect();
        Self { layout, penalty: V::splat(isa, penalty), shifter: LaneShifter::new(isa), taps }
    }

    /// Passes each vector of the message from `plane` to `sink`. Without `VERTICAL`, the rows are independent.
    #[inline(always)]
    pub fn send_message<const VERTICAL: bool>(&self, plane: &[V], edge: &Edge, mut sink: impl Sink<V>) {
        let (layout, shifter) = (self.layout, self.shifter);
        let sweep = Sweep::<V, VERTICAL>::new(edge, self.penalty, shifter.forbidden);
        assert!(edge.sender_rows.end.max(edge.receiver_rows.end) <= layout.height);
        assert!(layout.vector_count() <= plane.len().min(sink.len()));
        // SAFETY, here and below: a sweep reads only `edge.sender_rows` and writes only `edge.receiver_rows`, which
        // the assertions have checked for every chunk of the layout.
        let mut write =
            inlined!(|chunk: usize, v: usize, cost: V| unsafe { sink.write(layout.get_offset(chunk, v), cost) });

        // A row of a few vectors is loaded once, and its lanes are shifted in registers. That needs constant shifts.
        let load =
            inlined!(|chunk: isize, v: usize| unsafe { *plane.get_unchecked(layout.get_offset(chunk as usize, v)) });
        macro_rules! run_in_registers {
            ($shift:literal, $count:literal: $($chunk:literal)+) => {{
                let convolve_row = inlined!(|v| [$({
                    // The chunk of each tap, before it wraps around to other lanes.
                    const TAPS: [isize; 3] = [$chunk - $shift - 1, $chunk - $shift, $chunk - $shift + 1];
                    sweep.relax(
                        shifter.shift::<{ TAPS[0].div_euclid($count) }>(load(const { TAPS[0].rem_euclid($count) }, v)),
                        shifter.shift::<{ TAPS[1].div_euclid($count) }>(load(const { TAPS[1].rem_euclid($count) }, v)),
                        shifter.shift::<{ TAPS[2].div_euclid($count) }>(load(const { TAPS[2].rem_euclid($count) }, v)),
                    )
                }),+]);
                return sweep.run(convolve_row, write);
            }};
        }
        macro_rules! dispatch_shift {
            ($count:literal: $($chunk:literal)+) => {
                match edge.shift.0 {
                    -1 => run_in_registers!(-1, $count: $($chunk)+),
                    0 => run_in_registers!(0, $count: $($chunk)+),
                    _ => run_in_registers!(1, $count: $($chunk)+),
                }
            };
        }
        // These specializations are slow to compile, so only the common vector types have them. The last serves FOSE.
        if const { V::BITS == 16 && size_of::<V>() >= 32 } && layout.batch_size == 1 {
            match layout.chunk_count {
                1 => dispatch_shift!(1: 0),
                2 => dispatch_shift!(2: 0 1),
                4 if const { size_of::<V>() == 32 } && edge.shift.0 == 1 => run_in_registers!(1, 4: 0 1 2 3),
                _ => {}
            }
        }

        // Otherwise each tap is a load, which is unaligned if its chunk wraps around.
        for chunk in 0..layout.chunk_count {
            let first_tap = (chunk + TAP_RADIUS - 1).wrapping_add_signed(-edge.shift.0);
            let [before, rigid, after] = self.taps[first_tap..].first_chunk().expect("the shift is at most 1");
            let get_column = inlined!(|tap: &Tap<V>| Column::new(plane, tap.start, layout.height));
            let columns = [get_column(before), get_column(rigid), get_column(after)];
            let load = inlined!(|tap: usize, v: usize| unsafe { columns[tap].get(v) });
            let write = inlined!(|_, v, cost| write(chunk, v, cost));
            if first_tap >= TAP_RADIUS && first_tap + 3 <= TAP_RADIUS + layout.chunk_count {
                sweep.run(inlined!(|v| [sweep.relax(load(0, v), load(1, v), load(2, v))]), write);
            } else {
                let masks = [before.outside_mask, rigid.outside_mask, after.outside_mask];
                let load = inlined!(|tap: usize, v: usize| load(tap, v).or(masks[tap]));
                sweep.run(inlined!(|v| [sweep.relax(load(0, v), load(1, v), load(2, v))]), write);
            }
        }
    }
}

/// One pass over the rows of an edge.
struct Sweep<V, const VERTICAL: bool> {
    penalty: V,
    forbidden: V,
    sender_rows: Range<usize>,
    receiver_rows: Range<usize>,
    /// Row v of the message depends on the sender's rows up to v + `lookahead`.
    lookahead: isize,
    /// The first row of the message whose lookahead is beyond the sender's last row.
    tail_start: usize,
}

impl<V: Lanes, const VERTICAL: bool> Sweep<V, VERTICAL> {
    #[inline(always)]
    fn new(edge: &Edge, penalty: V, forbidden: V) -> Self {
        let Edge { shift, sender_rows, receiver_rows } = edge.clone();
        let lookahead = 1 - shift.1;
        assert!(match VERTICAL {
            true => receiver_rows.start.cast_signed() + lookahead >= sender_rows.start.cast_signed(),
            false => sender_rows == receiver_rows,
        });
        let tail_start =
            sender_rows.end.saturating_add_signed(-lookahead).min(receiver_rows.end).max(receiver_rows.start);
        Self { penalty, forbidden, sender_rows, receiver_rows, lookahead, tail_start }
    }

    #[inline(always)]
    fn relax(&self, before: V, rigid: V, after: V) -> V {
        rigid.min(before.min(after).saturating_add(self.penalty))
    }

    /// Applies the vertical taps to `N` chunks. `convolve_row(v)` applies the horizontal taps to the sender's row v.
    #[inline(always)]
    fn run<const N: usize>(&self, convolve_row: impl Fn(usize) -> [V; N], mut write: impl FnMut(usize, usize, V)) {
        if const { !VERTICAL } {
            for v in self.receiver_rows.clone() {
                for (chunk, &cost) in convolve_row(v).iter().enumerate() {
                    write(chunk, v, cost);
                }
            }
            return;
        }
        let get_last_row = |v: usize| v.wrapping_add_signed(self.lookahead);
        let outside = [self.forbidden; N];
        let (mut above, mut rigid) = (outside, outside);
        for lag in [2, 1] {
            let row = get_last_row(self.receiver_rows.start).wrapping_sub(lag);
            (above, rigid) = (rigid, if self.sender_rows.contains(&row) { convolve_row(row) } else { outside });
        }
        let mut write_row = inlined!(|v: usize, below: [V; N]| {
            for chunk in 0..N {
                write(chunk, v, self.relax(above[chunk], rigid[chunk], below[chunk]));
            }
            (above, rigid) = (rigid, below);
        });
        // Unrolling by two avoids register copies.
        let mut v = self.receiver_rows.start;
        while v + 1 < self.tail_start {
            write_row(v, convolve_row(get_last_row(v)));
            write_row(v + 1, convolve_row(get_last_row(v + 1)));
            v += 2;
        }
        if v < self.tail_start {
            write_row(v, convolve_row(get_last_row(v)));
        }
        for v in self.tail_start..self.receiver_rows.end {
            write_row(v, outside);
        }
    }
}
