// SPDX-License-Identifier: GPL-2.0

//! A ULP on the mock's fabric. It answers `ibping` at both ends, and each read of a file in its
//! debugfs directory runs one case, which prints its findings and then its result.

mod partitions;
#[path = "../common/rig.rs"]
mod rig;
mod sa;

use kernel::{debugfs::Scope, fmt};
use rig::*;

const GET: u8 = 0x01;
const SET: u8 = 0x02;

/// One port of the fabric.
struct End {
    key: PoolKey,
    rig: Rig,
}

impl End {
    fn open(device: &CStr) -> Result<Self> {
        let rig = Rig::open(c"ibal_test_opensm", device)?;
        let key = rig.pool_key()?;
        Ok(Self { key, rig })
    }

    fn agent(&self, class: u8) -> MadAgentBuilder<'_> {
        MadAgent::builder(&self.rig.device, PORT, &self.key, class)
    }

    fn mad(&self, method: u8, attribute_id: u16) -> Result<Mad> {
        let mut mad = self.key.get()?;
        let header = MadHeader::of_mut(mad.bytes_mut())?;
        header.set_method(method).set_attribute_id(attribute_id);
        Ok(mad)
    }

    fn gid(&self) -> Result<u128> {
        let attr = self.rig.device.query_port(PORT)?;
        Ok(attr.gids.first().ok_or(ENOENT)?.address.to_bits())
    }
}

fn ask(agent: &MadAgent, mad: Mad, to: &MadPeer, retry: Retry) -> Result<Mad> {
    wait(|done| agent.request(mad, to, retry, |response, _| done.keep(response)))?
}

/// The subnet manager starts at the near end.
struct Fabric {
    _ping: [MadAgent; 2],
    near: End,
    far: End,
}

type Output<'a, 'b> = &'a mut fmt::Formatter<'b>;

fn run(
    fabric: &Fabric,
    f: Output<'_, '_>,
    case: fn(&Fabric, Output<'_, '_>) -> Result,
) -> fmt::Result {
    let result = case(fabric, f);
    writeln!(f, "{result:?}")
}

fn start() -> Result<Pin<KBox<Scope<Fabric>>>> {
    let (near, far) = (End::open(c"mock_ib0")?, End::open(c"mock_ib1")?);
    let answer_pings = |end: &End| {
        end.agent(0x32).oui(0x00_1405).serve(&[GET], |mut mad, _| {
            mad.bytes_mut()[40..][..4].copy_from_slice(b"ibal");
            Some(mad)
        })
    };
    let _ping = [answer_pings(&near)?, answer_pings(&far)?];
    let fabric = Fabric { _ping, near, far };
    let files = Scope::dir(fabric, c"ibal_test_opensm", |fabric, dir| {
        macro_rules! cases {
            ($($name:literal $case:path,)*) => {
                $(dir.read_callback_file($name, fabric, &|it, f| run(it, f, $case));)*
            };
        }
        cases! {
            c"register" sa::register_services,
            c"services" sa::list_services,
            c"errors" sa::errors,
            c"report" sa::subscribe_and_hear,
            c"agents" partitions::agents,
            c"datagrams" partitions::datagrams,
            c"lost_partition" partitions::lost_partition,
            c"global_route" partitions::global_route,
        }
    });
    KBox::pin_init(files, GFP_KERNEL)
}

test_module!(
    "ibal_test_opensm",
    "Tests of ibal against a subnet manager",
    Pin<KBox<Scope<Fabric>>> = start()
);
