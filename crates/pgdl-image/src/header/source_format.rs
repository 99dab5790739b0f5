//! The metadata that an image keeps from its file, without a dependency on the file formats.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

/// The format that an image was read from, with the metadata that an output in that format inherits.
#[derive(Clone, Debug)]
pub enum SourceFormat {
    /// No file: the image was created in memory.
    Memory,
    /// NIfTI or Analyze.
    Nifti(Arc<dyn FormatMetadata>),
    /// An NPY file or an in-memory array.
    Npy,
    /// PNG.
    Png(Arc<dyn FormatMetadata>),
    /// TIFF, including ImageJ's and OME's variants.
    Tiff(Arc<dyn FormatMetadata>),
    /// A DICOM file or series.
    Dicom(Arc<dyn FormatMetadata>),
}

impl SourceFormat {
    /// Returns the format's metadata, if the format has any.
    pub(crate) fn metadata(&self) -> Option<&dyn FormatMetadata> {
        match self {
            Self::Memory | Self::Npy => None,
            Self::Nifti(metadata)
            | Self::Png(metadata)
            | Self::Tiff(metadata)
            | Self::Dicom(metadata) => Some(&**metadata),
        }
    }

    /// Returns the metadata if its type is `T`. A writer uses this to preserve its own format's.
    pub(crate) fn downcast_metadata<T: FormatMetadata>(&self) -> Option<&T> {
        (self.metadata()? as &dyn Any).downcast_ref()
    }
}

/// The test statistic that a file declares its values to be.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum TestStatistic {
    /// A z-score.
    Z,
    /// Student's t.
    T {
        /// The degrees of freedom, if the file has them.
        dof: Option<f64>,
    },
    /// Any other statistic, such as F, chi-square or a p-value.
    Other,
}

impl TestStatistic {
    /// Returns the degrees of freedom of a t statistic, if they are known.
    pub fn get_dof(self) -> Option<f64> {
        match self {
            Self::Z | Self::Other => None,
            Self::T { dof } => dof,
        }
    }
}

/// Metadata that only one file format interprets.
pub trait FormatMetadata: Any + Debug + Send + Sync {
    /// Returns a short description of the format.
    fn format_name(&self) -> String;

    /// Returns false if the image's affine is a placeholder, with no anatomical orientation.
    fn has_orientation(&self) -> bool {
        true
    }

    /// Returns true if the samples are palette indices and not intensities.
    fn is_indexed(&self) -> bool {
        false
    }

    /// Returns the test statistic that the samples are declared to be.
    fn get_test_statistic(&self) -> Option<TestStatistic> {
        None
    }

    /// Returns the extension and the contents of each file that accompanies a NIfTI output.
    fn get_bids_sidecars(&self) -> &[(&'static str, String)] {
        &[]
    }

    /// Returns the source format for an image of a derived quantity, such as labels, or `None` if
    /// this metadata applies to it unchanged.
    fn to_derived_format(&self) -> Option<SourceFormat> {
        None
    }
}
