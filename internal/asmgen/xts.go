package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
	"github.com/mmcloughlin/avo/x86"
)

// The AES kernels work on batches of eight registers, which is what two AES
// units with a latency of four cycles need to stay full. Round keys come in the
// layout of xts's type schedule, in which the last one is always at index 14.
const (
	batchRegs    = 8
	lastKey      = 14
	sharedRounds = 9 // the ordinary rounds that AES-128 has too
)

type aesKernel struct {
	isa
	decrypts     bool
	keys, rounds reg.Register
	state        []reg.VecVirtual
}

func generateXTS() {
	keyHelpers()
	for _, path := range []struct {
		isa
		name  string
		masks maskSource
	}{{sse, "AESNI", newDoubler()}, {avx256, "VAES", newByteStepper()}} {
		for _, decrypts := range []bool{false, true} {
			k := aesKernel{isa: path.isa, decrypts: decrypts}
			verb := pick(decrypts, "decrypt", "encrypt")
			k.blocks(verb + "Blocks" + path.name)
			k.units(verb+"Units"+path.name, path.masks)
		}
	}
}

// keyHelpers emits the steps of key expansion that would otherwise need tables,
// whose timing depends on the key.
func keyHelpers() {
	TEXT("subWord", NOSPLIT, "func(w uint64) uint32")
	Doc("subWord applies the S-box to each of the low four bytes of w.")
	x, out := XMM(), GP64()
	MOVQ(param("w"), x)
	PSLLDQ(U8(4), x)
	AESKEYGENASSIST(U8(0), x, x)
	MOVQ(x, out)
	Store(out.As32(), ReturnIndex(0))
	RET()

	TEXT("invMixColumns", NOSPLIT, "func(key *[16]byte)")
	Doc("invMixColumns turns a round key for encryption into one for decryption.")
	Pragma("noescape")
	key := Mem{Base: param("key")}
	x = sse.load(key)
	AESIMC(x, x)
	MOVOU(x, key)
	RET()
}

func (k *aesKernel) begin(name, params, doc string) {
	TEXT(name, NOSPLIT, "func(keys *[15][16]byte, rounds int, "+params+")")
	Doc(name + " " + doc)
	Pragma("noescape")
	k.keys, k.rounds, k.state = param("keys"), param("rounds"), k.regs(batchRegs)
}

func (k *aesKernel) key(i int) reg.VecVirtual { return k.broadcast(Mem{Base: k.keys, Disp: 16 * i}) }

// middleRounds emits all rounds but the last. It calls between for each register
// of the batch, to place other work where the AES units are the bottleneck.
func (k *aesKernel) middleRounds(between func(i int)) {
	for round := 1; round < lastKey; round++ {
		if round == sharedRounds+1 {
			jumpIf(k.rounds, JE, sharedRounds+1, "last_round")
		}
		key := k.key(round)
		for _, s := range k.state {
			k.binary(pick(k.decrypts, readsDst(x86.AESDEC), AESENC), pick(k.decrypts, VAESDEC, VAESENC), key, s, s)
		}
		if round <= batchRegs {
			between(round - 1)
		}
	}
	Label("last_round")
}

func (k *aesKernel) lastRound(key, s Op) {
	k.binary(pick(k.decrypts, readsDst(x86.AESDECLAST), AESENCLAST), pick(k.decrypts, VAESDECLAST, VAESENCLAST), key, s, s)
}

func (k *aesKernel) blocks(name string) {
	k.begin(name, "blocks *[17][16]byte, n int", "runs plain AES over 1 to 16 blocks, rounded up to a batch.")
	blocks, n := Mem{Base: param("blocks")}, param("n")
	Label("batch")
	key := k.key(0)
	for i, s := range k.state {
		k.mov(blocks.Offset(i*k.width), s)
		k.xor(key, s, s)
	}
	k.middleRounds(func(int) {})
	key = k.key(lastKey)
	for i, s := range k.state {
		k.lastRound(key, s)
		k.mov(s, blocks.Offset(i*k.width))
	}
	ADDQ(I32(batchRegs*k.width), blocks.Base)
	SUBQ(I32(batchRegs*k.width/16), n)
	JG(LabelRef("batch"))
	k.leave()
	RET()
}

// units emits the XTS loop. Masks are made one batch ahead, among the rounds,
// and across the ends of data units too. They wait on the stack, already added
// to the first round key (before) and to the last (after).
func (k *aesKernel) units(name string, source maskSource) {
	k.begin(name, "dst, src *byte, masks *[17][16]byte, n, unit int",
		"runs XTS over the whole blocks of 1 to 16 data units.")
	dst, src, first, n, unit := param("dst"), param("src"), Mem{Base: param("masks")}, param("n"), param("unit")
	batch := batchRegs * k.width
	frame := GP64()
	LEAQ(AllocLocal(2*batch+3*k.width).Offset(k.width-1), frame)
	ANDQ(I8(-k.width), frame)
	slot := func(i int) Mem { return Mem{Base: frame, Disp: i * k.width} }
	before, after := slot, func(i int) Mem { return slot(batchRegs + i) }
	firstKey, bothKeys := slot(2*batchRegs), slot(2*batchRegs+1)
	keep := func(a, b Op, to Mem) {
		t := k.reg()
		k.xor(a, b, t)
		k.mov(t, to)
	}
	produce := func(i int) {
		source.next(i, func(mask Op) { keep(firstKey, mask, before(i)) })
	}
	k.mov(k.key(0), firstKey)
	keep(firstKey, k.key(lastKey), bothKeys)
	source.begin()
	source.seed(first)
	for i, s := range k.state {
		produce(i)
		k.mov(firstKey, s) // a short batch leaves some registers unloaded
	}

	in, out, left := GP64(), GP64(), GP64()
	Label("unit")
	MOVQ(src, in)
	MOVQ(dst, out)
	MOVQ(unit, left)
	ANDQ(I8(-16), left)

	Label("batch")
	jumpIf(left, JB, batch, "load_part")
	for i, s := range k.state {
		k.mov(Mem{Base: in, Disp: i * k.width}, s)
	}
	Label("loaded")
	for i, s := range k.state {
		k.xor(before(i), s, s)
	}
	jumpIf(left, JA, batch, "rounds")
	ADDQ(I8(16), first.Base)
	source.seed(first)
	Label("rounds")
	k.middleRounds(func(i int) {
		t := k.load(before(i))
		k.xor(bothKeys, t, t)
		k.mov(t, after(i))
		produce(i)
	})
	for i, s := range k.state {
		k.lastRound(after(i), s)
	}
	jumpIf(left, JB, batch, "store_part")
	for i, s := range k.state {
		k.mov(s, Mem{Base: out, Disp: i * k.width})
	}
	ADDQ(I32(batch), in)
	ADDQ(I32(batch), out)
	SUBQ(I32(batch), left)
	JNZ(LabelRef("batch"))

	Label("stored")
	ADDQ(unit, src)
	ADDQ(unit, dst)
	DECQ(n)
	JNZ(LabelRef("unit"))
	Comment("Leave no round key on the stack.")
	zero := k.state[0]
	k.xor(zero, zero, zero)
	for i := range 2*batchRegs + 2 {
		k.mov(zero, slot(i))
	}
	k.leave()
	RET()

	k.part("load_part", "loaded", left, func(s Op, at int) { k.mov(Mem{Base: in, Disp: at}, s) })
	k.part("store_part", "stored", left, func(s Op, at int) { k.mov(s, Mem{Base: out, Disp: at}) })
}

// part moves a batch that is only left bytes long, and then jumps to done.
func (k *aesKernel) part(name, done string, left Op, move func(s Op, at int)) {
	Label(name)
	half := func(i int) string { return fmt.Sprint(name, "_half", i) }
	for i, s := range k.state {
		if k.width == 32 {
			jumpIf(left, JE, i*32+16, half(i))
		}
		if i == batchRegs-1 {
			break
		}
		move(s, i*k.width)
		jumpIf(left, JE, (i+1)*k.width, done)
	}
	JMP(LabelRef(done))
	if k.width == 32 {
		for i, s := range k.state {
			Label(half(i))
			move(s.AsX(), i*32)
			JMP(LabelRef(done))
		}
	}
}
