// SPDX-License-Identifier: GPL-2.0

//! The target for `ibal_disk`: a scratch disk in memory, open to any peer on port 7180.
//!
//! The protocol is that of `disk.h`.

#![forbid(unsafe_code)]

use core::{net::Ipv6Addr, ops::Range};
use ibal::{Access, Buffer, Client, CmId, Destroy, Domain, FastRegPool, Listener, Queue, Remote};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use zerocopy::byteorder::big_endian::{U16, U32, U64};

module! {
    type: Target,
    name: "ibal_disk_target",
    description: "ibal sample: the target for ibal_disk",
    license: "GPL",
    params: {
        mebibytes: u8 {
            default: 16,
            description: "Size of the disk (default: 16)",
        },
        invalidate: bool {
            default: true,
            description: "Invalidate a command's first key with the reply (default: yes)",
        },
    },
}

const PORT: u16 = 7180;
const DEPTH: u32 = 16;
const MAX_IO: usize = 128 * 1024;

#[derive(FromBytes)]
#[repr(C)]
struct Command {
    offset: U64,
    tag: U16,
    is_write: U16,
    key_count: U32,
    keys: [Key; 16],
}

#[derive(FromBytes)]
#[repr(C)]
struct Key {
    address: U64,
    rkey: U32,
    length: U32,
}

type Disk = Arc<Mutex<VVec<u8>>>;

struct Target {
    _listener: Listener,
    _client: Client,
}

impl kernel::Module for Target {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let size = match module_parameters::mebibytes.value() {
            0 => return Err(EINVAL),
            mebibytes => usize::from(mebibytes) << 20,
        };
        let disk = Arc::pin_init(new_mutex!(VVec::zeroed(size, GFP_KERNEL)?), GFP_KERNEL)?;
        let client = Client::open(module, c"ibal_disk_target", ())?;
        let address = (Ipv6Addr::UNSPECIFIED, PORT).into();
        Ok(Self {
            _listener: Listener::bind(&client, address, move |id| Session::accept(&id, &disk))?,
            _client: client,
        })
    }
}

/// One connection. Its posted operations own it.
struct Session {
    queue: Queue,
    pool: FastRegPool,
    disk: Disk,
}

/// A command in progress, which moves the bytes of one key at a time.
struct Task {
    session: Arc<Session>,
    command: Command,
    keys_done: usize,
    offset: usize,
}

impl Session {
    fn accept(id: &CmId, disk: &Disk) -> Result {
        let domain = Domain::new(&id.device()?)?;
        let pool = FastRegPool::builder(&domain).min(DEPTH).max(DEPTH);
        // A command's transfer can be queued behind the reply to the one before.
        let queue = Queue::builder(&domain).send_depth(DEPTH * (FastRegPool::SLOTS_PER_MR + 2));
        let session = Self {
            pool: pool.max_pages(MAX_IO.div_ceil(PAGE_SIZE) as u32).build()?,
            queue: queue.recv_depth(DEPTH).connected(id)?,
            disk: disk.clone(),
        };
        let session = Arc::new(session, GFP_KERNEL)?;
        for _ in 0..DEPTH {
            Self::expect(session.clone(), Buffer::paged(MAX_IO)?)?;
        }
        let capacity = disk.lock().len() as u64;
        session.queue.accept(&capacity.to_be_bytes())
    }

    /// Waits for a command, whose bytes will pass through `data`.
    fn expect(session: Arc<Self>, data: Buffer) -> Result {
        let (queue, message) = (session.queue.clone(), Buffer::new(size_of::<Command>())?);
        Ok(queue.recv(message, move |received, message| {
            session.or_disconnect(|| {
                received?;
                let command = Command::read_from_bytes(&message).map_err(|_| EPROTO)?;
                let task = Task {
                    session: session.clone(),
                    keys_done: 0,
                    offset: command.offset.get().try_into()?,
                    command,
                };
                KBox::new(task, GFP_KERNEL)?.step(data)
            })
        })?)
    }

    fn or_disconnect(&self, step: impl FnOnce() -> Result) {
        let Err(error) = step() else { return };
        if !matches!(error, ECANCELED | ECONNABORTED | ENODEV) {
            pr_warn!("a connection failed: {:?}\n", error);
        }
        self.queue.destroy_async();
    }
}

impl Task {
    fn keys(&self) -> Result<&[Key]> {
        let count = self.command.key_count.get() as usize;
        self.command.keys.get(..count).ok_or(EPROTO)
    }

    /// Where the next `len` bytes are, if they are on the disk.
    fn extent(&self, len: usize) -> Option<Range<usize>> {
        let end = self.offset.checked_add(len)?;
        (end <= self.session.disk.lock().len()).then_some(self.offset..end)
    }

    fn step(mut self: KBox<Self>, mut data: Buffer) -> Result {
        let Some(key) = self.keys()?.get(self.keys_done) else {
            return self.reply(data, false);
        };
        let (address, rkey) = (key.address.get(), key.rkey.get());
        data.set_len(key.length.get() as usize)?;
        let Some(extent) = self.extent(data.len()) else {
            return self.reply(data, true);
        };
        self.keys_done += 1;
        self.offset = extent.end;

        let (session, remote) = (self.session.clone(), Remote { address, rkey });
        let Session { queue, pool, disk } = &*session;
        if self.command.is_write.get() == 0 {
            data.copy_from_slice(&disk.lock()[extent]);
            let data = pool.map_wait(data, Access::WriteFrom, Some(queue), None)?;
            return Ok(queue.write_from(data, remote, |data| {
                self.session.clone().or_disconnect(|| self.step(data?))
            })?);
        }
        let data = pool.map_wait(data, Access::ReadInto, Some(queue), None)?;
        Ok(queue.read_into(data, remote, |data| {
            self.session.clone().or_disconnect(|| {
                let data = data?;
                self.session.disk.lock()[extent].copy_from_slice(&data);
                self.step(data)
            })
        })?)
    }

    fn reply(&self, data: Buffer, failed: bool) -> Result {
        let message = [self.command.tag, u16::from(failed).into()];
        let message = message.as_bytes().try_into()?;
        // The initiator may send its next command as soon as it has the reply.
        Session::expect(self.session.clone(), data)?;
        let queue = &self.session.queue;
        let key = self.keys()?.first();
        Ok(
            match key.filter(|_| module_parameters::invalidate.value()) {
                Some(key) => queue.send_and_invalidate(message, key.rkey.get(), |_, _| ()),
                None => queue.send(message, |_, _| ()),
            }?,
        )
    }
}
