# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# nfsd on $LINK without any daemon, and a mount of it through the ported client. Source it after
# common.sh.

NFS_EXPORT=$SCRATCH/export NFS_MOUNT=$SCRATCH/mount
_nfsd=$SCRATCH/nfsd

# _tell_cache NAME WORD...: what rpc.mountd would.
_tell_cache() { echo "${*:2}" >"/proc/net/rpc/$1/channel"; }

# nfs_serve MOUNT_ARG...: exports that file system, which it mounts on $NFS_EXPORT.
nfs_serve() {
	local expiry=$((EPOCHSECONDS + 86400))
	# nfsd asks for the transport by its alias.
	block_module svcrdma && load_modules ibal_port_nfs nfsd nfsv4 &&
		mkdir "$NFS_EXPORT" "$NFS_MOUNT" "$_nfsd" || return
	mount "$@" "$NFS_EXPORT" && defer umount "$NFS_EXPORT" &&
		mount -t nfsd nfsd "$_nfsd" && defer umount "$_nfsd" || return
	# Older versions would need lockd, and that rpcbind.
	echo '-2 -3' >"$_nfsd/versions" && echo 10 >"$_nfsd/nfsv4gracetime" &&
		echo 'rdma 20049' >"$_nfsd/portlist" && echo 4 >"$_nfsd/threads" || return
	defer nfs_unserve
	# The flags are insecure, no_subtree_check and fsid.
	_tell_cache auth.unix.ip nfsd "$IP4" $expiry ibal &&
		_tell_cache nfsd.export ibal "$NFS_EXPORT" $expiry $((0x2402)) 65534 65534 0 &&
		_tell_cache nfsd.fh ibal 1 '\x00000000' $expiry "$NFS_EXPORT"
}

nfs_unserve() { echo 0 >"$_nfsd/threads"; }

nfs_mount() {
	mount -i -t nfs4 -o "vers=4.1,proto=rdma,port=20049,addr=$IP4,clientaddr=$IP4,sec=sys" \
		"$IP4:/" "$NFS_MOUNT" && defer nfs_unmount
}

# The transport outlives the mount for a moment, and holds the module.
_nfs_closed() { no_object '^ *conn .* owner=ibal_port_nfs '; }
nfs_unmount() { ! mountpoint -q "$NFS_MOUNT" || { umount "$NFS_MOUNT" && wait_until _nfs_closed; }; }

# nfs_verify ARG...: writes multiples of 999 bytes, and checks each write soon after.
nfs_verify() {
	fio --alloc-size=1024 --aux-path="$SCRATCH" --name=ibal --filename="$NFS_MOUNT/file" --thread \
		--ioengine=libaio --direct=1 --iodepth=32 --rw=randwrite \
		--bssplit=999/20:4995/30:7992/20:20979/20:65934/8:200799/2 --verify=crc32c \
		--verify_fatal=1 --verify_backlog=64 --verify_state_save=0 "$@"
}
