/* SPDX-License-Identifier: GPL-2.0 */

/* Unlike Rust's copies, this one may race with a device. */
void ibal_helper_copy_shared_bytes(void *to, const void *from, size_t len)
{
	memcpy(to, from, len);
}
