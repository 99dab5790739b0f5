//! The operations that are not pointwise.

use super::{Fft, ScanGeometry, Shape};
use crate::Grid;

/// The value that a filter reads outside the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PaddingMode {
    /// Zero.
    Zero,
    /// The nearest voxel inside the grid. The filter then has no gradient with respect to its
    /// input.
    Nearest,
}

impl PaddingMode {
    /// Maps `index` into an axis of `length` voxels. Returns `None` where the padding is zero.
    #[inline]
    pub(crate) fn resolve_index(self, index: isize, length: usize) -> Option<usize> {
        let clamped_index = index.clamp(0, length as isize - 1);
        (clamped_index == index || self == Self::Nearest).then_some(clamped_index as usize)
    }
}

/// A centered convolution (a cross-correlation, as in PyTorch) with bias and stride 1.
///
/// The weights are a matrix with one column per output channel. Row `tap * input_channel_count +
/// input_channel` holds the weights of one input channel at one tap, with taps ordered along x,
/// then y, then z. The last row is the bias, so one kernel computes the gradients of both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    kernel_size: [usize; 3],
    /// The padding outside the grid.
    pub padding_mode: PaddingMode,
}

impl Conv {
    /// The largest kernel size along an axis.
    pub const MAX_KERNEL_SIZE: usize = 15;

    /// Creates a zero-padded 3x3 or 3x3x3 convolution.
    pub const fn new(dimension_count: usize) -> Self {
        Self::from_kernel_size([3, 3, if dimension_count == 3 { 3 } else { 1 }])
    }

    /// Creates a zero-padded convolution with `kernel_size` taps along x, y and z.
    ///
    /// # Panics
    /// If a size is even or exceeds [`Conv::MAX_KERNEL_SIZE`].
    pub const fn from_kernel_size(kernel_size: [usize; 3]) -> Self {
        let [width, height, depth] = kernel_size;
        assert!(width & height & depth & 1 == 1, "kernel sizes must be odd");
        assert!(
            width <= Self::MAX_KERNEL_SIZE
                && height <= Self::MAX_KERNEL_SIZE
                && depth <= Self::MAX_KERNEL_SIZE,
            "a kernel size exceeds `Conv::MAX_KERNEL_SIZE`"
        );
        Self { kernel_size, padding_mode: PaddingMode::Zero }
    }

    /// Replaces the padding mode.
    pub const fn with_padding(self, padding_mode: PaddingMode) -> Self {
        Self { padding_mode, ..self }
    }

    /// Returns the number of taps along x, y and z.
    #[inline]
    pub const fn kernel_size(self) -> [usize; 3] {
        self.kernel_size
    }

    /// Returns 3 if the kernel extends along z, and otherwise 2.
    pub const fn dimension_count(self) -> usize {
        if self.kernel_depth() > 1 { 3 } else { 2 }
    }

    /// Returns whether the kernel is 3x3 or 3x3x3, for which the back ends have specialized kernels.
    pub(crate) const fn has_fast_path(self) -> bool {
        matches!(self.kernel_size, [3, 3, 1 | 3])
    }

    /// Returns the number of taps along z.
    #[inline]
    pub const fn kernel_depth(self) -> usize {
        self.kernel_size[2]
    }

    /// Returns the total number of taps.
    #[inline]
    pub const fn tap_count(self) -> usize {
        self.kernel_size[0] * self.kernel_size[1] * self.kernel_size[2]
    }

    /// Returns the shape of the weight matrix, including the bias row.
    pub const fn weight_shape(
        self,
        input_channel_count: usize,
        output_channel_count: usize,
    ) -> Shape {
        Shape::matrix(self.tap_count() * input_channel_count + 1, output_channel_count)
    }

    /// Returns the number of input channels for a weight matrix of `weight_shape`.
    pub const fn input_channel_count(self, weight_shape: Shape) -> usize {
        (weight_shape.grid.width - 1) / self.tap_count()
    }
}

/// One term of a stencil: `weight` times the voxel at `offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StencilTap {
    /// The displacement in voxels along x, y and z.
    pub offset: [isize; 3],
    /// The coefficient.
    pub weight: f64,
}

impl StencilTap {
    /// Builds the non-zero taps of a centered filter along `axis` (0 is x). `weights` has odd
    /// length.
    pub fn from_axis_weights(axis: usize, weights: &[f64]) -> Vec<Self> {
        let build_tap = |(index, &weight)| {
            let mut offset = [0; 3];
            offset[axis] = index as isize - weights.len() as isize / 2;
            Self { offset, weight }
        };
        weights.iter().enumerate().map(build_tap).filter(|tap| tap.weight != 0.0).collect()
    }
}

/// The quantity that a phantom kernel renders.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PhantomQuantity {
    /// The composited field.
    Value,
    /// The label of the topmost labelled layer, or 0.
    Label,
}

/// An operation that is not pointwise.
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// A convolution. Reads an image and weights.
    Conv(Conv),
    /// The gradient of a convolution's input. Reads an output gradient and weights.
    ConvInputGradient(Conv),
    /// The gradient of a convolution's weights. Reads an image and an output gradient.
    ConvWeightGradient(Conv),
    /// Multiplies two matrices.
    Matmul {
        /// Whether the left matrix is transposed.
        is_transposed: bool,
    },
    /// A Fourier transform along one axis.
    Fft(Fft),
    /// Multiplies two complex tensors of the same shape.
    ComplexProduct {
        /// Whether the second is conjugated.
        is_conjugate: bool,
    },
    /// Interpolates a grid at scattered points. Reads values, the points and their cell starts.
    Interpolation {
        /// Whether to spread the points onto the grid instead.
        is_adjoint: bool,
    },
    /// Copies the elements at separable indices. Reads a tensor and the indices.
    Gather {
        /// The axis of the input along which each spatial axis of the output runs.
        source_axes: [usize; 3],
    },
    /// The line integrals of a CT scan. Reads slices or sinograms, and view directions.
    Radon {
        /// The shape of the beam, and the position of the rotation axis.
        geometry: ScanGeometry,
        /// Whether to back-project sinograms instead of projecting slices.
        is_adjoint: bool,
    },
    /// Sums blocks of elements. As the adjoint of broadcasting, it covers pooling and reduction.
    Sum,
    /// Filters each channel with constant taps.
    Stencil(Vec<StencilTap>, PaddingMode),
    /// A periodically varying filter. Reads an image, and weights for each sample.
    PeriodicFilter {
        /// The size of the filter's support.
        window: Grid,
    },
    /// Moves each block of voxels into the channels of one voxel.
    PixelUnshuffle,
    /// The inverse of [`Kernel::PixelUnshuffle`].
    PixelShuffle,
    /// Copies each input into a tensor of zeros: output index `i` reads index `i + offset` of the
    /// input, with one offset for each [`Axis`](super::Axis). The copies do not overlap. This
    /// covers slicing, concatenation and zero padding.
    OffsetCopy(Vec<[isize; 5]>),
    /// Generates standard normal noise. Reads two keys for each sample.
    Noise,
    /// Renders a scene. Reads a layer table for each sample.
    Phantom(PhantomQuantity),
}

impl Kernel {
    /// Returns the convolution, if this kernel is its forward pass or one of its gradients.
    pub fn as_conv(&self) -> Option<Conv> {
        match *self {
            Self::Conv(conv) | Self::ConvInputGradient(conv) | Self::ConvWeightGradient(conv) => {
                Some(conv)
            }
            _ => None,
        }
    }

    /// Computes the radius, in voxels along x, y and z, of the neighborhood of the first input that
    /// an output voxel reads. Returns `None` if the kernel is not spatially local.
    pub fn compute_input_radii(&self) -> Option<[usize; 3]> {
        match self {
            Self::Conv(conv) | Self::ConvInputGradient(conv) => {
                Some(conv.kernel_size.map(|size| size / 2))
            }
            Self::Stencil(taps, _) => Some([0, 1, 2].map(|axis| {
                taps.iter().map(|tap| tap.offset[axis].unsigned_abs()).max().unwrap_or(0)
            })),
            Self::PeriodicFilter { window } => Some(window.sizes().map(|size| size / 2)),
            Self::Sum | Self::PixelUnshuffle | Self::PixelShuffle => Some([0; 3]),
            Self::ConvWeightGradient(_)
            | Self::Matmul { .. }
            | Self::Fft(_)
            | Self::ComplexProduct { .. }
            | Self::Interpolation { .. }
            | Self::Gather { .. }
            | Self::Radon { .. }
            | Self::OffsetCopy(_)
            | Self::Noise
            | Self::Phantom(_) => None,
        }
    }

    /// Returns whether input `index` may be a fused expression, and may be stored in 16 bits.
    pub fn is_fusable_input(&self, index: usize) -> bool {
        match self {
            Self::Conv(_) | Self::ConvInputGradient(_) => index == 0,
            Self::ConvWeightGradient(_) | Self::Sum => true,
            _ => false,
        }
    }

    /// Returns the name used in profiles and messages.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Conv(_) => "conv",
            Self::ConvInputGradient(_) => "input gradient",
            Self::ConvWeightGradient(_) => "weight gradient",
            Self::Matmul { .. } => "matmul",
            Self::Fft(_) => "FFT",
            Self::ComplexProduct { .. } => "complex product",
            Self::Interpolation { is_adjoint: false } => "interpolation",
            Self::Interpolation { is_adjoint: true } => "gridding",
            Self::Gather { .. } => "gather",
            Self::Radon { is_adjoint: false, .. } => "projection",
            Self::Radon { is_adjoint: true, .. } => "back-projection",
            Self::Sum => "sum",
            Self::Stencil(..) => "stencil",
            Self::PeriodicFilter { .. } => "filter",
            Self::PixelUnshuffle => "pixel unshuffle",
            Self::PixelShuffle => "pixel shuffle",
            Self::OffsetCopy(_) => "offset copy",
            Self::Noise => "noise",
            Self::Phantom(_) => "phantom",
        }
    }
}
