//! AMD's real runtime, which needs no GPU to be loaded. `cargo xtask rocm` installs it and runs this.

use hip_sys::hip::Hip;
use hipfile::{Device, Error, Runtime};

#[test]
#[ignore = "needs libamdhip64: run `cargo xtask rocm`"]
fn the_real_runtime_loads_and_says_whether_it_has_a_device() {
    let hip = Hip::load().unwrap();
    println!("HIP {}", hip.version());
    assert_eq!(hip.missing(), [""; 0]);
    assert!((6..20).contains(&hip.version().parts().0));
    assert_eq!(hip.error_name(100), Some("hipErrorNoDevice"));

    match Device::builder().runtime(Runtime::Hip).open() {
        Ok(gpu) => assert_eq!(gpu.alloc::<u8>(1).unwrap().to_vec().unwrap(), [0]),
        Err(error) => {
            println!("{error}");
            assert!(
                matches!(error, Error::NoGpu { .. })
                    && error.to_string().contains("hipErrorNoDevice")
            );
            assert!(hip_sys::ais::Ais::through_hip(hip).is_none());
            assert!(Device::auto().unwrap().runtime() != Runtime::Hip);
        }
    }
}
