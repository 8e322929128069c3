//! Run-time selection of an instruction set, and the instructions that `fearless_simd` lacks.

use fearless_simd::{Level, Simd, kernel, prelude::*};

use crate::{Error, Result};

/// Evaluates `$body` with `$isa` bound to the token of an [`InstructionSet`].
macro_rules! with_isa {
    ($set:expr, $isa:ident => $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            $crate::InstructionSet::Avx512($isa) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::InstructionSet::Avx2($isa) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::InstructionSet::Sse2($isa) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::InstructionSet::Neon($isa) => $body,
        }
    };
}

/// A SIMD instruction set that this processor supports. Warping gives identical results on every one.
///
/// ```
/// use facewarp_core::InstructionSet;
///
/// let name = InstructionSet::detect_best().name();
/// assert_eq!(InstructionSet::from_name(name)?.name(), name);
/// # Ok::<(), facewarp_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    /// 512-bit vectors.
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    /// 256-bit vectors.
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    /// 128-bit vectors.
    #[cfg(target_arch = "x86_64")]
    Sse2(fearless_simd::Sse2),
    /// 128-bit vectors.
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
}

impl InstructionSet {
    /// Returns every supported set, fastest first.
    pub fn detect_all() -> Vec<Self> {
        let level = Level::new();
        let sets = cfg_select! {
            target_arch = "x86_64" => {
                [level.as_avx512().map(Self::Avx512), level.as_avx2().map(Self::Avx2), level.as_sse2().map(Self::Sse2)]
            }
            target_arch = "aarch64" => { [level.as_neon().map(Self::Neon)] }
        };
        sets.into_iter().flatten().collect()
    }

    /// Returns the fastest set. SSE2 and NEON are part of their architectures, so one always exists.
    pub fn detect_best() -> Self {
        Self::detect_all()[0]
    }

    /// Returns the set with a case-insensitive [`name`](Self::name).
    ///
    /// # Errors
    /// [`Error::UnsupportedInstructionSet`] if the processor has no such set.
    pub fn from_name(name: &str) -> Result<Self> {
        let sets = Self::detect_all();
        sets.iter().copied().find(|set| set.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::UnsupportedInstructionSet {
                name: name.into(),
                available: sets.into_iter().map(Self::name).collect(),
            }
        })
    }

    /// Returns `"avx512"`, `"avx2"`, `"sse2"` or `"neon"`.
    pub fn name(self) -> &'static str {
        with_isa!(self, isa => isa.name())
    }

    /// Returns AVX2 instead of AVX-512, for data that fills no more than 256 bits.
    pub(crate) fn limit_to_256_bits(self) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let (Self::Avx512(_), Some(avx2)) = (self, Level::new().as_avx2()) {
            return Self::Avx2(avx2);
        }
        self
    }
}

/// Compiles `$body` for the token's instruction set. All vector code that it calls must be `#[inline(always)]`.
macro_rules! vectorized {
    ($isa:expr, $body:expr) => {
        fearless_simd::Simd::vectorize(
            $isa,
            #[inline(always)]
            move || $body,
        )
    };
}

/// Marks a closure that contains vector code, which must be inlined into a `vectorized!` body.
macro_rules! inlined {
    ($closure:expr) => {
        std::convert::identity(
            #[inline(always)]
            $closure,
        )
    };
}

/// Prefetches each address into the L2 cache, and advances it by one element. The addresses need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(addresses: &mut [*const T]) {
    for address in addresses {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: SSE is part of the architecture, and a prefetch accesses nothing.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
        }
        *address = address.wrapping_add(1);
    }
}

pub(crate) trait Isa: Simd {
    fn name(self) -> &'static str;

    /// The sum of absolute differences of each eight bytes.
    fn sad(self, a: Self::u64s, b: Self::u64s) -> Self::u64s;

    /// The upper halves of the products of 16-bit lanes.
    fn mul_high(self, a: Self::u64s, b: Self::u64s) -> Self::u64s;

    /// Narrows 32-bit lanes below 2¹⁵ to 16 bits. In each 128 bits, `a`'s come first and then `b`'s.
    fn pack(self, a: Self::u64s, b: Self::u64s) -> Self::u64s;
}

macro_rules! impl_isa {
    ($token:ident, $label:literal, $register:ty, $($name:ident: |$a:ident, $b:ident| $body:expr;)+) => {
        impl Isa for fearless_simd::$token {
            fn name(self) -> &'static str {
                $label
            }
            $(
            #[inline(always)]
            fn $name(self, a: Self::u64s, b: Self::u64s) -> Self::u64s {
                kernel!(
                    #[inline(always)]
                    fn $name(_isa: $token, $a: $register, $b: $register) -> $register {
                        $body
                    }
                );
                let bytes: Self::u8s = $name(self, a.to_bytes().into(), b.to_bytes().into()).simd_into(self);
                bytes.bitcast()
            }
        )+}
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;

    impl_isa! {
        Sse2, "sse2", __m128i,
        sad: |a, b| _mm_sad_epu8(a, b);
        mul_high: |a, b| _mm_mulhi_epu16(a, b);
        pack: |a, b| _mm_packs_epi32(a, b);
    }
    impl_isa! {
        Avx2, "avx2", __m256i,
        sad: |a, b| _mm256_sad_epu8(a, b);
        mul_high: |a, b| _mm256_mulhi_epu16(a, b);
        pack: |a, b| _mm256_packs_epi32(a, b);
    }
    impl_isa! {
        Avx512, "avx512", __m512i,
        sad: |a, b| _mm512_sad_epu8(a, b);
        mul_high: |a, b| _mm512_mulhi_epu16(a, b);
        pack: |a, b| _mm512_packs_epi32(a, b);
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::*;

    impl_isa! {
        Neon, "neon", uint8x16_t,
        sad: |a, b| vreinterpretq_u8_u64(vpaddlq_u32(vpaddlq_u16(vpaddlq_u8(vabdq_u8(a, b)))));
        mul_high: |a, b| {
            let (a, b) = (vreinterpretq_u16_u8(a), vreinterpretq_u16_u8(b));
            let (low, high) = (vmull_u16(vget_low_u16(a), vget_low_u16(b)), vmull_high_u16(a, b));
            vreinterpretq_u8_u16(vuzp2q_u16(vreinterpretq_u16_u32(low), vreinterpretq_u16_u32(high)))
        };
        pack: |a, b| vreinterpretq_u8_u16(vuzp1q_u16(vreinterpretq_u16_u8(a), vreinterpretq_u16_u8(b)));
    }
}
