//! Tomography scans in the Data Exchange layout of HDF5 (De Carlo et al. 2014).

use std::f64::consts::TAU;
use std::path::Path;

use hdf5_reader::{Dataset, Datatype, Hdf5File};

use super::ArrayInfo;
use super::buffer::allocate_zeroed;
use super::input::{InputFile, validate_shape};
use super::samples::{Dtype, SampleEncoding};
use crate::error::file::{FileError, FileResult, catch_decoder_panic, malformed};
use crate::{Image, Result};

/// The arrays of a scan. Each has the axes (exposure, row, column), unless the file orders them
/// otherwise.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DataExchangeScan {
    /// `/exchange/data`.
    pub projections: Image,
    /// Whether the projections have the axes (row, exposure, column).
    pub is_sinogram_order: bool,
    /// `/exchange/data_white`.
    pub flats: Option<Image>,
    /// `/exchange/data_dark`.
    pub darks: Option<Image>,
    /// `/exchange/theta` in degrees. Angles that span at most 2π are taken to be radians.
    pub angles: Option<Vec<f64>>,
}

impl From<hdf5_reader::error::Error> for FileError {
    fn from(error: hdf5_reader::error::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}

/// Reads the samples of `dataset` in native byte order.
fn read_bytes(dataset: &Dataset) -> FileResult<(Vec<u8>, Dtype, Vec<usize>)> {
    let dtype = match *dataset.dtype() {
        Datatype::FloatingPoint { size: 4, .. } => Dtype::Float32,
        Datatype::FloatingPoint { size: 8, .. } => Dtype::Float64,
        Datatype::FixedPoint { size: 1, signed, .. } => {
            if signed {
                Dtype::Int8
            } else {
                Dtype::Uint8
            }
        }
        Datatype::FixedPoint { size: 2, signed, .. } => {
            if signed {
                Dtype::Int16
            } else {
                Dtype::Uint16
            }
        }
        Datatype::FixedPoint { size: 4, signed, .. } => {
            if signed {
                Dtype::Int32
            } else {
                Dtype::Uint32
            }
        }
        Datatype::FixedPoint { size: 8, signed, .. } => {
            if signed {
                Dtype::Int64
            } else {
                Dtype::Uint64
            }
        }
        _ => malformed!("dataset {} does not hold real numbers", dataset.name()),
    };
    let shape: Vec<usize> = dataset.shape().iter().map(|&size| size as usize).collect();
    let mut bytes = allocate_zeroed(validate_shape(&shape)? * dtype.size_bytes())?;
    dataset.read_native_bytes_into(&mut bytes)?;
    Ok((bytes, dtype, shape))
}

fn read_image(dataset: &Dataset) -> FileResult<Image> {
    let (bytes, dtype, shape) = read_bytes(dataset)?;
    Ok(ArrayInfo { shape, ..ArrayInfo::default() }.read_image(bytes, dtype, false)?)
}

fn read_angles(dataset: &Dataset) -> FileResult<Vec<f64>> {
    let (bytes, dtype, _) = read_bytes(dataset)?;
    let angles = SampleEncoding::from_dtype(dtype).decode_physical_values(&bytes);
    let span = angles.iter().copied().fold(f64::MIN, f64::max)
        - angles.iter().copied().fold(f64::MAX, f64::min);
    Ok(if span <= TAU + 0.01 { angles.into_iter().map(f64::to_degrees).collect() } else { angles })
}

impl DataExchangeScan {
    /// Returns whether `path` has the extension of an HDF5 file.
    pub fn has_extension(path: &Path) -> bool {
        path.extension().is_some_and(|extension| {
            ["h5", "hdf5", "hdf"].iter().any(|known| extension.eq_ignore_ascii_case(known))
        })
    }

    /// Reads the scan at `path`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read_scan = || {
            InputFile::open(path)?;
            let file = Hdf5File::open(path)?;
            let Ok(group) = file.group("/exchange") else {
                malformed!("it has no readable group /exchange, as Data Exchange requires")
            };
            let find_dataset = |name: &str| match group.dataset(name) {
                Err(hdf5_reader::error::Error::DatasetNotFound(_)) => Ok(None),
                // A scan without dark fields may store an array of 0 exposures.
                result => result.map(|dataset| (!dataset.shape().contains(&0)).then_some(dataset)),
            };
            let Some(projections) = find_dataset("data")? else {
                malformed!("it has no /exchange/data, as Data Exchange requires")
            };
            let axes = projections.attribute("axes").and_then(|attribute| attribute.read_string());
            Ok(Self {
                projections: read_image(&projections)?,
                is_sinogram_order: axes.is_ok_and(|axes| axes.starts_with("y:")),
                flats: find_dataset("data_white")?.as_ref().map(read_image).transpose()?,
                darks: find_dataset("data_dark")?.as_ref().map(read_image).transpose()?,
                angles: find_dataset("theta")?.as_ref().map(read_angles).transpose()?,
            })
        };
        catch_decoder_panic(read_scan).map_err(|error| error.with_path(path))
    }
}
