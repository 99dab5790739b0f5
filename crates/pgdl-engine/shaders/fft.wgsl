// One pass of a Fourier transform of length LENGTH = RADIX * (LENGTH / RADIX) along AXIS. A thread
// computes one channel of one voxel.
//
// With W = exp(SIGN 2 pi i / LENGTH) and S = LENGTH / RADIX, the first pass computes
//     T[k + RADIX n] = sum over j < RADIX of x[S j + n] W^(S j k)
// and the second
//     X[k] = sum over n < S of T[k mod RADIX + RADIX n] W^(n k) / sqrt(LENGTH).
// ORIGIN is the index of sample 0 in the input of the first pass, or in the output of the second.

fn multiply_complex(a: vec2f, b: vec2f) -> vec2f {
    return vec2f(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

// Computes W^exponent by a Taylor series at a quarter of the angle, because WGSL allows `sin` and
// `cos` an error of 2^-11.
fn compute_twiddle(exponent: u32) -> vec2f {
    let turns = f32(exponent % LENGTH) / f32(LENGTH);
    let angle = select(-1.5707964, 1.5707964, IS_INVERSE) * (turns - round(turns));
    let square = angle * angle;
    var terms = vec2f(1.0 / 40320.0, 1.0 / 362880.0);
    terms = vec2f(1.0 / 720.0, 1.0 / 5040.0) - square * terms;
    terms = vec2f(1.0 / 24.0, 1.0 / 120.0) - square * terms;
    terms = vec2f(1.0 / 2.0, 1.0 / 6.0) - square * terms;
    let quarter = (1.0 - square * terms) * vec2f(1.0, angle);
    let half_turn = multiply_complex(quarter, quarter);
    return multiply_complex(half_turn, half_turn);
}

fn load_complex(voxel: vec4u, index: u32) -> vec2f {
    var position = voxel;
    position[AXIS] = index;
    return vec2f(load_image(position, 0u), select(0.0, load_image(position, 1u), IMAGE_CHANNELS == 2u));
}

fn compute_output(voxel: vec4u, channel: u32) -> f32 {
    const STRIDE = LENGTH / RADIX;
    var sum = vec2f();
    if IS_FIRST_PASS {
        let frequency = voxel[AXIS] % RADIX * STRIDE;
        for (var term = 0u; term < RADIX; term++) {
            let twiddle = compute_twiddle(term * frequency);
            let sample = term * STRIDE + voxel[AXIS] / RADIX;
            for (var index = (sample + ORIGIN) % LENGTH; index < IMAGE_SIZE[AXIS]; index += LENGTH) {
                sum += multiply_complex(load_complex(voxel, index), twiddle);
            }
        }
        return sum[channel];
    }
    let frequency = (voxel[AXIS] + LENGTH - ORIGIN) % LENGTH;
    for (var term = 0u; term < STRIDE; term++) {
        let value = load_complex(voxel, frequency % RADIX + term * RADIX);
        sum += multiply_complex(value, compute_twiddle(term * frequency));
    }
    return sum[channel] / sqrt(f32(LENGTH));
}
