//! The options of `pgdl reconstruct ct`.

use std::path::{Path, PathBuf};

use crate::cli::error::{CliError, CliResult};
use crate::cli::read_args::ReadArgs;
use crate::cli::value_parsers::{parse_non_negative, parse_positive};
use crate::io::{self, DataExchangeScan};
use crate::reconstruct::{Angles, Beam, BeamDistances, Scanner, SinogramLayout};
use crate::{Grid, Image};

#[derive(Clone, Copy, clap::ValueEnum)]
enum DivergentBeam {
    /// A point source in the plane of each slice
    Fan,
    /// One point source, opposite to the middle row of the detector
    Cone,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct CtArgs {
    /// Projection angles in degrees: a text or NPY file, a list such as 0,4,8, or an evenly spaced
    /// range such as 0:360, whose end is exclusive [default: 0:180; 0:360 with --beam, or if opposite
    /// views match]
    #[arg(long, allow_hyphen_values = true)]
    angles: Option<PathBuf>,
    /// Slice size as COLUMNSxROWS, for a sinogram that covers the corners [default: the detector
    /// count, with zeros outside the inscribed circle]
    #[arg(long)]
    size: Option<Grid>,
    /// Axis order: d for detectors, a for angles, s for slices [default: da; for a volume sda, or das
    /// in NIfTI; unless another order is detected from the data; asd for counts and cone beams]
    #[arg(long, value_name = "LETTERS")]
    layout: Option<SinogramLayout>,
    /// Exposures without the object; the input then holds counts
    #[arg(long, value_name = "FILE")]
    flats: Option<PathBuf>,
    /// Exposures without the beam
    #[arg(long, value_name = "FILE")]
    darks: Option<PathBuf>,
    /// Detector index of the rotation axis, from 0 [default: estimated]
    #[arg(long, value_name = "INDEX", value_parser = parse_non_negative, allow_negative_numbers = true)]
    center: Option<f64>,
    /// Shape of a divergent beam onto a flat detector [default: parallel]
    #[arg(long, requires_all = ["source_distance", "detector_distance", "pitch"])]
    beam: Option<DivergentBeam>,
    /// Distance from the source to the rotation axis
    #[arg(long, value_name = "LENGTH", requires = "beam", value_parser = parse_positive, allow_negative_numbers = true)]
    source_distance: Option<f64>,
    /// Distance from the rotation axis to the detector
    #[arg(long, value_name = "LENGTH", requires = "beam", value_parser = parse_non_negative, allow_negative_numbers = true)]
    detector_distance: Option<f64>,
    /// Spacing of the detector's pixels, in the unit of the distances
    #[arg(long, value_name = "LENGTH", requires = "beam", value_parser = parse_positive, allow_negative_numbers = true)]
    pitch: Option<f64>,
}

impl CtArgs {
    pub fn list_input_paths(&self) -> Vec<&PathBuf> {
        [&self.angles, &self.flats, &self.darks].into_iter().flatten().collect()
    }

    /// Reads the sinogram at `input` and its scanner. The options override what an HDF5 file holds.
    pub fn read_scan(&self, input: &Path, read_args: &ReadArgs) -> CliResult<(Image, Scanner)> {
        if let Some(size) = self.size.filter(|size| size.depth != 1) {
            return Err(CliError::InvalidSliceSize { size });
        }
        let (sinogram, mut scanner) = match DataExchangeScan::has_extension(input) {
            true => Scanner::from_data_exchange(DataExchangeScan::read(input)?),
            false => (read_args.open_single_series(input)?.read()?, Scanner::default()),
        };
        scanner.angles =
            self.angles.as_deref().map(read_angles).transpose()?.unwrap_or(scanner.angles);
        scanner.layout = self.layout.clone().or(scanner.layout);
        scanner.flats = self.flats.as_ref().map(io::read).transpose()?.or(scanner.flats);
        scanner.darks = self.darks.as_ref().map(io::read).transpose()?.or(scanner.darks);
        (scanner.size, scanner.center) =
            (self.size.map(|size| [size.width, size.height]), self.center);
        if let Self {
            beam: Some(beam),
            source_distance: Some(source_distance),
            detector_distance: Some(detector_distance),
            pitch: Some(pitch),
            ..
        } = *self
        {
            let distances = BeamDistances { source_distance, detector_distance, pitch };
            scanner.beam = match beam {
                DivergentBeam::Fan => Beam::Fan(distances),
                DivergentBeam::Cone => Beam::Cone(distances),
            };
        }
        Ok((sinogram, scanner))
    }
}

/// Reads the value of `--angles`. `argument` is a path if that file exists, or if it contains a
/// letter other than the `e` of an exponent. Otherwise it is parsed as a list or a range.
fn read_angles(argument: &Path) -> CliResult<Angles> {
    let text = argument.to_string_lossy();
    let is_non_numeric_letter = |character: char| character.is_alphabetic() && character != 'e';
    match argument.exists() || text.contains(is_non_numeric_letter) {
        true => Ok(Angles::load(argument)?),
        false => Angles::parse(&text).map_err(CliError::InvalidAngles),
    }
}
