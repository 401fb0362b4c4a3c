package docs

import (
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

var (
	fenced      = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	inlineCode  = regexp.MustCompile("`[^`\n]*`")
	link        = regexp.MustCompile(`(?m)(?:\]\(|^\[[^\]]+\]: +|(?:src|href)=")([^\s)"]+)`)
	heading     = regexp.MustCompile(`(?m)^#+ +(.*)$`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

func prose(tree fs.FS, page string) (string, error) {
	text, err := fs.ReadFile(tree, page)
	return fenced.ReplaceAllString(string(text), ""), err
}

// resolves reports whether a link leads to a file and, in a page, to a heading as GitHub names it.
func resolves(tree fs.FS, page, target string) bool {
	u, err := url.Parse(target)
	if err != nil || u.IsAbs() {
		return err == nil
	}
	if u.Path != "" {
		page = path.Join(path.Dir(page), u.Path)
	}
	if _, err := fs.Stat(tree, page); err != nil || u.Fragment == "" || path.Ext(page) != ".md" {
		return err == nil
	}
	text, _ := prose(tree, page)
	return slices.ContainsFunc(heading.FindAllStringSubmatch(text, -1), func(m []string) bool {
		return u.Fragment == strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-")
	})
}

func brokenLinks(t *testing.T, tree fs.FS) (broken []string) {
	t.Helper()
	err := fs.WalkDir(tree, ".", func(page string, _ fs.DirEntry, err error) error {
		if page == ".git" || page == "dist" {
			return fs.SkipDir
		}
		if err != nil || path.Ext(page) != ".md" {
			return err
		}
		text, err := prose(tree, page)
		for _, m := range link.FindAllStringSubmatch(inlineCode.ReplaceAllString(text, ""), -1) {
			if !resolves(tree, page, m[1]) {
				broken = append(broken, fmt.Sprintf("%s: %s", page, m[1]))
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return broken
}

func TestLinksResolve(t *testing.T) {
	for _, broken := range brokenLinks(t, os.DirFS("..")) {
		t.Errorf("broken link in %s", broken)
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	got := brokenLinks(t, fstest.MapFS{
		"a.md":   {Data: []byte("# Top\n[1](d/b.md#the-run-command) [2](#top) [3](d) [4](https://example.com/x) `f[i](x)`\n![5](c.svg) [6](d/b.md#hidden)")},
		"d/b.md": {Data: []byte("## The `run` command!\n```\n# hidden\nf[i](x)\n```\n[7](../a.md) [8](a.md)\n\n[9]: gone.md")},
	})
	if want := []string{"a.md: c.svg", "a.md: d/b.md#hidden", "d/b.md: a.md", "d/b.md: gone.md"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
