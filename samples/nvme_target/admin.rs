// SPDX-License-Identifier: GPL-2.0

//! The commands of an admin queue: properties, features, Identify and log pages.

use crate::{
    connection::{Action, Connection, State, MAX_DEPTH, MAX_IN_CAPSULE, MAX_TRANSFER},
    spec::{ensure, Command, Status, DISCOVERY_NQN},
    subsystem::{Controller, BLOCK_SHIFT, NSID},
};
use ibal::Storage;
use kernel::{fmt::Write, prelude::*, str::Formatter, sync::atomic::Relaxed};

const VERSION: u32 = 0x0001_0300;
const CC_EN: u32 = 1;
const CC_SHN: u32 = 3 << 14;
/// CSS, MPS and AMS, for each of which only 0 is supported.
const CC_UNSUPPORTED: u32 = 0x3ff0;

impl Controller {
    pub(crate) fn is_ready(&self) -> bool {
        self.cc.load(Relaxed) & (CC_EN | CC_SHN) == CC_EN
    }
}

fn respond(result: impl Into<u64>) -> Result<Action, Status> {
    Ok(Action::Respond(Status(0, result.into())))
}

/// A data structure of 4 KiB that is zero but for `fields`, which are at their byte offsets.
fn structure(fields: &[(usize, &[u8])]) -> Result<Storage> {
    let page = Storage::new(4096)?;
    for (offset, bytes) in fields {
        page.write(*offset, bytes)?;
    }
    Ok(page)
}

/// An ASCII field, which is padded with spaces.
fn ascii<const N: usize>(value: impl core::fmt::Display) -> Result<[u8; N]> {
    let mut field = [b' '; N];
    write!(Formatter::new(&mut field), "{value}")?;
    Ok(field)
}

impl Connection {
    pub(crate) fn property(
        &self,
        controller: &Controller,
        command: &Command,
        fctype: u8,
    ) -> Result<Action, Status> {
        const SET: u8 = 0x00;
        const GET: u8 = 0x04;
        const CAP: (u32, u32) = (0x00, 1);
        const VS: (u32, u32) = (0x08, 0);
        const CC: (u32, u32) = (0x14, 0);
        const CSTS: (u32, u32) = (0x1c, 0);
        let [size, offset, value, ..] = command.dwords();
        let cc = controller.cc.load(Relaxed);
        match (fctype, (offset, size & 7)) {
            // The NVM command set, a time-out of 60 s, contiguous queues, and MQES.
            (GET, CAP) => respond((1 << 37) | (120 << 24) | (1 << 16) | u64::from(MAX_DEPTH - 1)),
            (GET, VS) => respond(VERSION),
            (GET, CC) => respond(cc),
            (GET, CSTS) if controller.is_ready() => respond(1u32),
            // A reset or a shutdown is complete only when no command can touch the data any more.
            (GET, CSTS) => {
                let is_busy = self.subsystem.delete_io_queues(controller);
                let shst = u32::from(cc & CC_SHN != 0) << if is_busy { 2 } else { 3 };
                respond(shst | (cc & CC_EN) | u32::from(is_busy))
            }
            (SET, CC) if value & CC_UNSUPPORTED == 0 => {
                controller.cc.store(value, Relaxed);
                if !controller.is_ready() {
                    controller.has_event_request.store(false, Relaxed);
                    self.subsystem.delete_io_queues(controller);
                }
                respond(0u32)
            }
            (GET | SET, _) => Err(Status::INVALID_FIELD),
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    pub(crate) fn admin(
        &self,
        state: &mut State,
        controller: &Controller,
        command: &Command,
    ) -> Result<Action, Status> {
        const GET_LOG_PAGE: u8 = 0x02;
        const IDENTIFY: u8 = 0x06;
        const ABORT: u8 = 0x08;
        const SET_FEATURES: u8 = 0x09;
        const GET_FEATURES: u8 = 0x0a;
        const ASYNC_EVENT_REQUEST: u8 = 0x0c;
        const KEEP_ALIVE: u8 = 0x18;
        const NUMBER_OF_QUEUES: u8 = 0x07;
        const KEEP_ALIVE_TIMER: u8 = 0x0f;

        ensure(controller.is_ready(), Status::SEQUENCE_ERROR)?;
        let [cdw10, value, ..] = command.dwords();
        let to_host = |data: Storage| {
            let remote = command.remote(data.len())?;
            Ok(Action::ToHost(data, remote))
        };
        match (command.opcode, cdw10 as u8) {
            (GET_LOG_PAGE, lid) => to_host(self.log_page(controller, command, lid)?),
            (IDENTIFY, cns) => to_host(self.identify(controller, command.nsid.get(), cns)?),
            // The command was not aborted.
            (ABORT, _) => respond(1u32),
            (SET_FEATURES, _) if cdw10 >> 31 != 0 => Err(Status::NOT_SAVEABLE),
            (SET_FEATURES | GET_FEATURES, NUMBER_OF_QUEUES) => {
                respond(u32::from(self.subsystem.max_queues - 2) * 0x1_0001)
            }
            (GET_FEATURES, KEEP_ALIVE_TIMER) => respond(controller.kato.load(Relaxed)),
            (SET_FEATURES, KEEP_ALIVE_TIMER) => {
                controller.kato.store(value, Relaxed);
                self.set_timer(state, value);
                respond(0u32)
            }
            (SET_FEATURES | GET_FEATURES, _) => Err(Status::INVALID_FIELD),
            // Nothing changes while the target is enabled, so there is never an event.
            (ASYNC_EVENT_REQUEST, _) => {
                let is_first = !controller.has_event_request.xchg(true, Relaxed);
                ensure(is_first, Status::EVENT_LIMIT).map(|()| Action::Hold)
            }
            (KEEP_ALIVE, _) => {
                self.set_timer(state, controller.kato.load(Relaxed));
                respond(0u32)
            }
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    fn identify(&self, controller: &Controller, nsid: u32, cns: u8) -> Result<Storage, Status> {
        const NAMESPACE: u8 = 0;
        const CONTROLLER: u8 = 1;
        const ACTIVE_NAMESPACES: u8 = 2;
        const DESCRIPTORS: u8 = 3;
        let namespace = &self.subsystem.namespace;
        let blocks = (namespace.data.len() as u64 >> BLOCK_SHIFT).to_le_bytes();
        // The extension identifier, and a locally administered OUI.
        let nguid = (((namespace.created as u128) << 64) | (0x02ba14 << 40)).to_be_bytes();
        Ok(match (cns, nsid) {
            (CONTROLLER, _) => self.identify_controller(controller),
            _ if controller.is_discovery => return Err(Status::INVALID_FIELD),
            (NAMESPACE, NSID) => structure(&[
                (0, &blocks),          // NSZE
                (8, &blocks),          // NCAP
                (16, &blocks),         // NUSE
                (30, &[1]),            // NMIC: shared
                (104, &nguid),         // NGUID
                (130, &[BLOCK_SHIFT]), // LBAF0.LBADS
            ]),
            (ACTIVE_NAMESPACES, 0) => structure(&[(0, &NSID.to_le_bytes())]),
            (ACTIVE_NAMESPACES, ..0xffff_fffe) => structure(&[]),
            (DESCRIPTORS, NSID) => structure(&[(0, &[2, 16]), (4, &nguid)]),
            (NAMESPACE | ACTIVE_NAMESPACES | DESCRIPTORS, _) => {
                return Err(Status::INVALID_NAMESPACE)
            }
            _ => return Err(Status::INVALID_FIELD),
        }?)
    }

    fn identify_controller(&self, controller: &Controller) -> Result<Storage> {
        let (nqn, namespaces) = match controller.is_discovery {
            true => (DISCOVERY_NQN, 0),
            false => (self.subsystem.nqn.to_bytes(), 1),
        };
        let serial = ascii::<20>(self.subsystem.namespace.created)?;
        let mdts = (MAX_TRANSFER / 4096).ilog2() as u8;
        let ioccsz = (size_of::<Command>() + MAX_IN_CAPSULE) as u32 / 16;
        structure(&[
            (4, &serial),                            // SN
            (24, &ascii::<40>("ibal_nvme_target")?), // MN
            (64, &ascii::<8>(1)?),                   // FR
            (76, &[2]),                              // CMIC: several controllers
            (77, &[mdts]),                           // MDTS
            (78, &controller.id.to_le_bytes()),      // CNTLID
            (80, &VERSION.to_le_bytes()),            // VER
            (260, &[3]),                             // FRMW: one slot, read-only
            (261, &[4]),                             // LPA: log pages have offsets
            (320, &[1]),                             // KAS: 100 ms
            (512, &[0x66, 0x44]),                    // SQES, CQES
            (514, &MAX_DEPTH.to_le_bytes()),         // MAXCMD
            (516, &[namespaces]),                    // NN
            (536, &[5, 0, 0x10]),                    // SGLS: keyed, and offsets
            (768, nqn),                              // SUBNQN
            (1792, &ioccsz.to_le_bytes()),           // IOCCSZ
            (1796, &[1]),                            // IORCSZ
            (1803, &[1]),                            // MSDBD
        ])
    }

    fn log_page(
        &self,
        controller: &Controller,
        command: &Command,
        lid: u8,
    ) -> Result<Storage, Status> {
        const ERROR_INFORMATION: u8 = 0x01;
        const HEALTH: u8 = 0x02;
        const FIRMWARE_SLOTS: u8 = 0x03;
        const DISCOVERY: u8 = 0x70;
        let page = match (lid, controller.is_discovery) {
            (ERROR_INFORMATION | HEALTH, false) => structure(&[]),
            (FIRMWARE_SLOTS, false) => structure(&[(0, &[1]), (8, &ascii::<8>(1)?)]),
            (DISCOVERY, true) => self.discovery_log(),
            _ => return Err(Status::INVALID_LOG_PAGE),
        }?;
        let [numdl, numdu, lpol, lpou, ..] = command.dwords();
        let fits = numdu as u16 == 0 && lpou == 0 && lpol % 4 == 0 && lpol < 4096;
        ensure(fits, Status::INVALID_FIELD)?;
        let (start, len) = (lpol as usize, ((numdl >> 16) as usize + 1) * 4);
        let part = page.slice(start..start + len);
        part.map_err(|_| Status::INVALID_FIELD)
    }

    /// One entry: the subsystem, at the address that this host has reached.
    fn discovery_log(&self) -> Result<Storage> {
        const ENTRY: usize = 1024;
        let (ip, port) = (self.local.ip(), self.local.port());
        structure(&[
            (8, &[1]),                                    // NUMREC
            (ENTRY, &[1]),                                // TRTYPE: RDMA
            (ENTRY + 1, &[1 + u8::from(ip.is_ipv6())]),   // ADRFAM
            (ENTRY + 2, &[2]),                            // SUBTYPE: NVM subsystem
            (ENTRY + 6, &[0xff, 0xff]),                   // CNTLID: dynamic
            (ENTRY + 8, &MAX_DEPTH.to_le_bytes()),        // ASQSZ
            (ENTRY + 32, &ascii::<32>(port)?),            // TRSVCID
            (ENTRY + 256, self.subsystem.nqn.to_bytes()), // SUBNQN
            (ENTRY + 512, &ascii::<256>(ip)?),            // TRADDR
            (ENTRY + 768, &[1, 1, 1]),                    // TSAS: RC, any provider, RDMA_CM
        ])
    }
}
