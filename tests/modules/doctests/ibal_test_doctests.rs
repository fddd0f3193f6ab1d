// SPDX-License-Identifier: GPL-2.0

//! Runs the examples in ibal's rustdoc as it loads, and logs the result of each.
//!
//! They are not KUnit cases, since a kernel thread cannot register user memory. An example's hidden
//! lines can use `rig`, which is a new [`Rig`], and what `examples` imports.

#[path = "../common/rig.rs"]
mod rig;
mod setup;

use rig::*;

test_module!(
    "ibal_test_doctests",
    "The examples in ibal's rustdoc",
    () = run()
);

/// Where an example is, and its code.
type Example = (&'static str, fn(&Rig) -> Result);

#[forbid(unsafe_code)]
mod examples {
    use crate::rig::{env, limit, no_retry, rdma_read, rdma_write, NEVER, PORT};
    use crate::setup::*;
    use ibal::*;
    use kernel::prelude::*;

    // A failed assertion ends its example, where those of `core` would panic.
    macro_rules! assert {
        ($condition:expr) => {
            let holds: bool = $condition;
            if !holds {
                return Err(crate::rig::check_failed(stringify!($condition)));
            }
        };
    }

    macro_rules! assert_eq {
        ($left:expr, $right:expr) => {
            assert!($left == $right)
        };
    }

    pub(crate) const ALL: &[crate::Example] = &include!(env!("IBAL_EXAMPLES"));
}

fn run() -> Result {
    for (place, example) in examples::ALL {
        let rig = Rig::new()?;
        match example(&rig) {
            Ok(()) => pr_info!("{} passed\n", *place),
            Err(error) => pr_err!("{} failed with {:?}\n", *place, error),
        }
        rig.client.close();
    }
    Ok(())
}
