//! Runs a network over an image of any size, tile by tile.

mod input_mapping;
mod model_choice;
mod program_cache;
mod runner;
mod slice_layout;
mod tiled_network;
mod tiling;
mod white_noise;

pub use self::model_choice::ModelChoice;
pub use self::program_cache::{ProgramCache, ProgramKey};
pub use self::slice_layout::{MIN_VOLUME_EXTENT, SliceLayout, find_stack_axis};
pub use self::tiled_network::TiledNetwork;
pub use self::tiling::{Tile, Tiling};
pub use self::white_noise::{
    MAX_MIXED_CONTRAST, NetworkInput, WhiteNoiseDenoiser, select_denoising_model, select_precision,
};
