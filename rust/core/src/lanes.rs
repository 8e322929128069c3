//! A vector of costs, 16 or 32 bits each, at the native width of an instruction set.
//!
//! Costs are stored doubled and added with saturation. Only a saturated cost is odd, it stays odd, and it never
//! exceeds the true cost. So an even optimum is exact, and an odd one is recomputed in wider lanes.

use fearless_simd::{Simd, SimdIntElement, prelude::*};

use crate::isa::Isa;

pub(crate) type Words<V> = <<V as Lanes>::Isa as Simd>::u64s;

/// # Safety
/// A vector is its `LANES` elements and nothing else, and any bits are a valid vector. Loads that straddle two vectors
/// rely on that.
pub(crate) unsafe trait Lanes: Copy + 'static {
    type Isa: Isa;
    type Element: Element;
    const LANES: usize;
    const BITS: u32 = 8 * size_of::<Self::Element>() as u32;
    /// Forbidden, or saturated.
    const MAX: u64 = (1 << Self::BITS) - 1;

    /// Costs above `MAX` saturate, here and in `from_fn`.
    fn splat(isa: Self::Isa, cost: u64) -> Self;
    fn from_fn(isa: Self::Isa, cost: impl FnMut(usize) -> u64) -> Self;
    fn from_words(words: Words<Self>) -> Self;
    fn isa(self) -> Self::Isa;
    fn get_lane(&self, lane: usize) -> u64;

    fn saturating_add(self, other: Self) -> Self;
    fn wrapping_add(self, other: Self) -> Self;
    fn wrapping_sub(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn halve(self) -> Self;
    /// The upper half of each lane's product.
    fn mul_high(self, other: Self) -> Self;
    /// Lane `l` takes lane `l + OFFSET`, or `fill` where there is none. `OFFSET` is 0, or ±2ⁿ below `LANES`.
    fn offset_lanes<const OFFSET: isize>(self, fill: Self) -> Self;
    /// Byte b takes byte `indices[b]` of the concatenation of `self` and `fill`. It is fast with 512 bits only.
    fn shuffle_bytes(self, fill: Self, indices: Self) -> Self;
    fn reduce_min(self) -> u64;

    /// Each lane takes the minimum of the lanes that are a multiple of `batch_size`, a power of two, away from it.
    #[inline(always)]
    fn reduce_min_per_target(mut self, batch_size: usize) -> Self {
        macro_rules! fold {
            ($($lanes:literal)+) => {$(
                if const { $lanes < Self::LANES } && $lanes >= batch_size {
                    self = self.min(self.offset_lanes::<$lanes>(self));
                }
            )+};
        }
        fold!(16 8 4 2 1);
        self
    }

    /// `MAX` in every lane, opaque to the optimizer so that it stays in a register. Otherwise it is rematerialized
    /// inside loops, by an instruction with a false dependency on the previous iteration.
    #[inline(always)]
    fn splat_max(isa: Self::Isa) -> Self {
        Self::splat(isa, std::hint::black_box(Self::MAX))
    }

    #[inline(always)]
    fn to_element(cost: u64) -> Self::Element {
        Self::Element::from_saturating(cost)
    }

    /// Returns the lanes of consecutive vectors as one slice.
    #[inline(always)]
    fn as_elements(vectors: &[Self]) -> &[Self::Element] {
        const { assert!(size_of::<Self>() == Self::LANES * size_of::<Self::Element>()) };
        // SAFETY: a vector is its `LANES` integers and nothing else, as just asserted, and is aligned at least as well.
        unsafe { std::slice::from_raw_parts(vectors.as_ptr().cast(), vectors.len() * Self::LANES) }
    }

    #[inline(always)]
    fn as_elements_mut(vectors: &mut [Self]) -> &mut [Self::Element] {
        let length = Self::as_elements(vectors).len();
        // SAFETY: as in `as_elements`, and any bits are a valid vector.
        unsafe { std::slice::from_raw_parts_mut(vectors.as_mut_ptr().cast(), length) }
    }
}

/// Shifts the lanes of a vector by a constant offset, and fills the vacated lanes with `MAX`.
#[derive(Clone, Copy)]
pub(crate) struct LaneShifter<V> {
    pub forbidden: V,
    /// For the offsets -1 and 1.
    indices: [V; 2],
}

impl<V: Lanes> LaneShifter<V> {
    pub fn new(isa: V::Isa) -> Self {
        let lane_bytes = V::BITS as usize / 8;
        let build_indices = |offset: isize| {
            V::from_fn(isa, |lane| {
                let from = lane.wrapping_add_signed(offset).min(V::LANES);
                (0..lane_bytes).map(|byte| ((from * lane_bytes + byte) as u64) << (8 * byte)).sum()
            })
        };
        Self { forbidden: V::splat_max(isa), indices: [build_indices(-1), build_indices(1)] }
    }

    #[inline(always)]
    pub fn shift<const OFFSET: isize>(&self, vector: V) -> V {
        // With constant indices, the compiler would split this shuffle into two.
        if const { size_of::<V>() == 64 && V::BITS == 16 && OFFSET.abs() == 1 } {
            return vector.shuffle_bytes(self.forbidden, self.indices[usize::from(OFFSET > 0)]);
        }
        vector.offset_lanes::<OFFSET>(self.forbidden)
    }
}

pub(crate) trait Element: SimdIntElement + Into<u64> + 'static {
    type Vector<S: Simd>: SimdInt<S, Element = Self, ByteVector = S::u8s>;
    fn from_saturating(cost: u64) -> Self;
}

macro_rules! impl_element {
    ($element:ty, $vector:ident) => {
        impl Element for $element {
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn from_saturating(cost: u64) -> Self {
                cost.min(Self::MAX.into()) as Self
            }
        }
    };
}
impl_element!(u16, u16s);
impl_element!(u32, u32s);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct CostVector<S: Isa, E: Element>(E::Vector<S>);

macro_rules! lanewise {
    ($($name:ident: |$a:ident, $b:ident| $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            let ($a, $b) = (self.0, other.0);
            Self($body)
        }
    )+};
}

// SAFETY: `CostVector` is a vector of integers, with a token of no size.
unsafe impl<S: Isa, E: Element> Lanes for CostVector<S, E> {
    type Isa = S;
    type Element = E;
    const LANES: usize = <E::Vector<S>>::LEN;

    lanewise! {
        saturating_add: |a, b| a.saturating_add(b);
        wrapping_add: |a, b| a + b;
        wrapping_sub: |a, b| a - b;
        min: |a, b| a.min(b);
        and: |a, b| a & b;
        or: |a, b| a | b;
        mul_high: |a, b| if const { Self::BITS == 16 } {
            a.token().mul_high(a.bitcast(), b.bitcast()).bitcast()
        } else {
            let (a, b): (S::u64s, S::u64s) = (a.bitcast(), b.bitcast());
            let (even, odd) = ((a & 0xFFFF_FFFF) * (b & 0xFFFF_FFFF), (a >> 32) * (b >> 32));
            (even >> 32 | odd & !0xFFFF_FFFF).bitcast()
        };
    }

    #[inline(always)]
    fn splat(isa: S, cost: u64) -> Self {
        Self(<E::Vector<S>>::splat(isa, E::from_saturating(cost)))
    }

    #[inline(always)]
    fn from_fn(isa: S, mut cost: impl FnMut(usize) -> u64) -> Self {
        let mut vector = Self::splat(isa, 0);
        for (lane, element) in vector.0.as_mut_slice().iter_mut().enumerate() {
            *element = E::from_saturating(cost(lane));
        }
        vector
    }

    #[inline(always)]
    fn from_words(words: S::u64s) -> Self {
        Self(words.bitcast())
    }

    #[inline(always)]
    fn isa(self) -> S {
        self.0.token()
    }

    #[inline(always)]
    fn get_lane(&self, lane: usize) -> u64 {
        self.0[lane].into()
    }

    #[inline(always)]
    fn halve(self) -> Self {
        Self(self.0 >> 1)
    }

    #[inline(always)]
    fn offset_lanes<const OFFSET: isize>(self, fill: Self) -> Self {
        if const { OFFSET == 0 } {
            return self;
        }
        let (first, second) = if OFFSET > 0 { (self.0, fill.0) } else { (fill.0, self.0) };
        // With `const`, only one case reaches the optimizer, which saves most of the build time.
        macro_rules! slide {
            ($($start:literal)+) => {$(
                if const { OFFSET.rem_euclid(Self::LANES as isize) == $start } {
                    return Self(first.slide::<$start>(second));
                }
            )+};
        }
        slide!(1 2 3 4 6 7 8 12 14 15 16 24 28 30 31);
        unreachable!("not a supported lane offset")
    }

    #[inline(always)]
    fn shuffle_bytes(self, fill: Self, indices: Self) -> Self {
        Self(self.0.concat_swizzle_dyn(fill.0, indices.0.to_bytes()))
    }

    #[inline(always)]
    fn reduce_min(self) -> u64 {
        self.0.reduce_min().into()
    }
}
