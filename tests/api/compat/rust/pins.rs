// SPDX-License-Identifier: GPL-2.0

//! The ways to pin an item. Each stops compiling if the item changes so as to break a ULP.
//!
//! A pin may start with `for [PARAMETERS]`. With `as [TYPES]` it is also linked for those types.

/// Makes the function `pinned`, and has the module link to all that it uses.
macro_rules! linked {
    ([$($example:ty),*] $pinned:item) => {
        const _: () = {
            $pinned

            #[used]
            static KEPT: fn() -> *const () = || pinned::<$($example),*> as *const ();
        };
    };
}

/// Gives a pin both of its lists, which may be empty, and passes it to the rule `@` of `$pin`.
macro_rules! with_lists {
    ($pin:ident for $parameters:tt as $examples:tt $($rest:tt)*) => {
        $pin! { @ $parameters $examples $($rest)* }
    };
    ($pin:ident for $parameters:tt $($rest:tt)*) => { $pin! { @ $parameters [] $($rest)* } };
    ($pin:ident $($rest:tt)*) => { $pin! { @ [] [] $($rest)* } };
}

/// A function, or a variant with fields, has exactly this signature.
macro_rules! function {
    (@ [$($parameter:tt)*] $examples:tt $function:expr => $signature:ty) => {
        linked! { $examples fn pinned<$($parameter)*>() -> $signature { $function } }
    };
    ($($pin:tt)*) => { with_lists! { function $($pin)* } };
}

/// For a function whose result has no name.
macro_rules! call {
    (@ [$($parameter:tt)*] $examples:tt $arguments:tt -> $result:ty = $call:expr) => {
        linked! { $examples fn pinned<$($parameter)*> $arguments -> $result { $call } }
    };
    ($($pin:tt)*) => { with_lists! { call $($pin)* } };
}

macro_rules! const_call {
    (@ [$($parameter:tt)*] $examples:tt $arguments:tt -> $result:ty = $call:expr) => {
        linked! { $examples const fn pinned<$($parameter)*> $arguments -> $result { $call } }
    };
    ($($pin:tt)*) => { with_lists! { const_call $($pin)* } };
}

/// A constant, or a variant without fields.
macro_rules! constant {
    ($constant:expr => $type:ty) => {
        const _: $type = $constant;
    };
}

macro_rules! field {
    (@ [$($parameter:tt)*] [] $owner:ty => $field:tt: $type:ty) => {
        const _: () = {
            fn _pinned<$($parameter)*>(owner: &$owner) -> *const $type {
                &raw const owner.$field
            }
        };
    };
    ($($pin:tt)*) => { with_lists! { field $($pin)* } };
}

/// The type has no other fields or variants, so a ULP can build it and match on it.
macro_rules! exhaustive {
    (@ [$($parameter:tt)*] [] $type:ty => $pattern:pat) => {
        const _: () = {
            fn _pinned<$($parameter)*>(value: $type) {
                match value {
                    $pattern => {}
                }
            }
        };
    };
    ($($pin:tt)*) => { with_lists! { exhaustive $($pin)* } };
}

macro_rules! implements {
    (@ [$($parameter:tt)*] [] $type:ty => $($bounds:tt)*) => {
        const _: () = {
            trait _Pinned: $($bounds)* {}

            impl<$($parameter)*> _Pinned for $type {}
        };
    };
    ($($pin:tt)*) => { with_lists! { implements $($pin)* } };
}

/// A ULP can implement the trait with these methods alone.
macro_rules! implementable {
    ([$($impl:tt)*] $trait:path => $(fn $method:ident $arguments:tt $(-> $result:ty)?;)*) => {
        const _: () = {
            enum _Never {}

            // SAFETY: Where that is asked for: there is no such value.
            $($impl)* $trait for _Never {
                $(fn $method $arguments $(-> $result)? { unreachable!() })*
            }
        };
    };
}
